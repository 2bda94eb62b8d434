# @package _global_
defaults:
  - override /data: wikitext
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.pretraining.PretrainSettings
data:
  max_tokens: 2048
optimizer:
  lr: ${rlhf.if:${model.lora.rank},1.0e-4,1.0e-5}
