# @package _global_
defaults:
  - grpo@algorithm
  - override /reward: null
  - _self_

algorithm:
  _target_: rlhf.algorithms.on_policy_distillation.OnPolicyDistillSettings
  group_size: 4
  teacher:
    path: ???  # a model with the student's vocabulary
    revision: null  # Hub branch, tag or commit
  teacher_coef: 1.0  # weight of the teacher's advantage, to which that of any reward is added
