# @package _global_
algorithm:
  _target_: rlhf.algorithms.inference.ScoreSettings
  tokenize: false  # read rows with model.path's tokenizer and chat template, for rewards that need a response's tokens
train:
  batch_size: 256
