# @package _global_
defaults:
  - dpo
  - _self_

algorithm:
  loss: ipo
  average: true
