# @package _global_
defaults:
  - dpo
  - _self_

algorithm:
  loss: simpo
  beta: 2.0
  gamma: 0.5
  average: true
