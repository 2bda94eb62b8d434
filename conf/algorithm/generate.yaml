# @package _global_
defaults:
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.inference.GenerateSettings
  group_size: 1  # responses a prompt
  keep: all  # all, or best: the one of each prompt with the highest reward
train:
  batch_size: 256
