# @package _global_
algorithm:
  _target_: rlhf.algorithms.rounds.RejectionSamplingSettings
  group_size: 8  # responses a prompt
  update_epochs: 1  # passes over each round's data
  mini_batches: 8  # updates a pass
  min_reward: null  # a prompt whose best reward is lower is left out
  condition_on: null  # conditional SFT: train on every response with its reward stated, and sample after stating this one
train:
  steps: 3
  batch_size: 256
  eval_every: 1
checkpoint:
  every: 1
optimizer:
  lr: ${rlhf.if:${model.lora.rank},1.0e-4,1.0e-5}
