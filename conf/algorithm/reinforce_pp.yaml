defaults:
  - grpo
  - _self_

advantage: reward
whiten: true
kl:
  estimator: k1
  placement: reward
