# @package _global_
algorithm:
  _target_: rlhf.algorithms.rounds.IterativeDPOSettings
  group_size: 8  # responses a prompt
  update_epochs: 1  # passes over each round's data
  mini_batches: 8  # updates a pass
  loss: dpo  # dpo, ipo, rcdpo, rpo, rebel, kto_pair, simpo or orpo
  beta: 0.1  # scales the log-ratios; higher stays nearer the reference
  label_smoothing: 0.0  # share of the pairs that are taken to be the wrong way round
  gamma: 0.0  # margin that the chosen reply is to win by
  average: false  # a reply's mean log-prob, rather than the sum
  sft_coef: 0.0  # weight of the chosen reply's mean cross-entropy
  reference:
    path: null  # null: the model that the run started from
    revision: null  # Hub branch, tag or commit
train:
  steps: 3
  batch_size: 256
  eval_every: 1
checkpoint:
  every: 1
