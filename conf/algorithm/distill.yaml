# @package _global_
defaults:
  - sft
  - _self_

algorithm:
  _target_: rlhf.algorithms.supervised.DistillSettings
  teacher:
    path: ???  # a model with the student's vocabulary
    revision: null  # Hub branch, tag or commit
  teacher_coef: 0.4  # share of the loss that is the teacher's distribution; the rest is the data's tokens
