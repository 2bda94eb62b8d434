# @package _global_
defaults:
  - override /data: kto_mix
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.scorers.ClassifierSettings
optimizer:
  lr: ${rlhf.if:${model.lora.rank},1.0e-4,1.0e-5}
