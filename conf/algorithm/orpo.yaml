# @package _global_
defaults:
  - dpo
  - _self_

algorithm:
  loss: orpo
  average: true
  sft_coef: 1.0
