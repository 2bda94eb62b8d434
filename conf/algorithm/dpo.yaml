# @package _global_
defaults:
  - override /data: ultrafeedback
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.preferences.DPOSettings
  loss: dpo  # dpo, ipo, rcdpo, rpo, rebel, kto_pair, simpo or orpo
  beta: 0.1  # scales the log-ratios; higher stays nearer the reference
  label_smoothing: 0.0  # share of the pairs that are taken to be the wrong way round
  gamma: 0.0  # margin that the chosen reply is to win by
  average: false  # a reply's mean log-prob, rather than the sum
  sft_coef: 0.0  # weight of the chosen reply's mean cross-entropy
  reference:
    path: null  # null: the model that the run started from
    revision: null  # Hub branch, tag or commit
    cache: false  # compute its log-probs before the first step, so that no second model stays in memory
