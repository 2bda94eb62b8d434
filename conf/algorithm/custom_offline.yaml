# @package _global_
defaults:
  - override /data: ultrafeedback
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.custom.CustomOfflineSettings
  path: ???  # file.py:name or package.module:name of your loss, which is given one prompt's replies
  kwargs: {}  # its keyword arguments
  rows: pairs  # pairs (the chosen reply, then the rejected one) or demonstrations (one reply, as for sft)
  needs_reference: false  # give it the reference's log-probs too
  reference:
    path: null  # null: the model that the run started from
    revision: null  # Hub branch, tag or commit
