# @package _global_
defaults:
  - override /data: math_shepherd
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.scorers.PRMSettings
  step_separator: "\n"  # follows each step; on the command line, \n is a newline
optimizer:
  lr: ${rlhf.if:${model.lora.rank},1.0e-4,1.0e-5}
