# @package _global_
defaults:
  - override /data: gsm8k
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.supervised.SFTSettings
  turns: all  # the assistant's turns that are trained: all or last
optimizer:
  lr: ${rlhf.if:${model.lora.rank},1.0e-4,1.0e-5}
