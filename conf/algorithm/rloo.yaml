defaults:
  - grpo
  - _self_

advantage: leave_one_out
reduction: sum
kl:
  estimator: k1
  placement: reward
