# @package _global_
defaults:
  - override /data: kto_mix
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.preferences.KTOSettings
  beta: 0.1  # scales the log-ratios; higher stays nearer the reference
  desirable_weight: 1.0  # of a good reply's loss
  undesirable_weight: 1.0  # of a bad one's
  reference:
    path: null  # null: the model that the run started from
    revision: null  # Hub branch, tag or commit
    cache: false  # compute its log-probs before the first step, so that no second model stays in memory
