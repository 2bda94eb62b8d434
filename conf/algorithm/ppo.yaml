defaults:
  - grpo
  - _self_

_target_: rlhf.algorithms.ppo.PPOSettings
group_size: 4
advantage: reward
gae_lambda: 0.95  # 1 trusts the rewards, and 0 the critic
whiten: true
update_epochs: 2
mini_batches: 2
kl:
  coef: 0.01
  estimator: k1
  placement: reward
critic:
  shared: false  # true: a head on the policy, rather than a model of its own
  path: null  # a reward model or language model with the policy's vocabulary; null: the model that the run started from
  revision: null  # Hub branch, tag or commit
  lr: ${rlhf.if:${model.lora.rank},1.0e-4,1.0e-5}  # peak learning rate of a critic that isn't shared
  warmup_steps: 0  # steps in which only the critic is trained
  clip: 0.2  # how far a rollout's updates may pull a value; null: no clipping
  coef: 0.2  # weight of a shared critic's loss
