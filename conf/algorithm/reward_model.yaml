# @package _global_
defaults:
  - override /data: ultrafeedback
  - override /reward: null

algorithm:
  _target_: rlhf.algorithms.scorers.RewardModelSettings
  loss: bradley_terry  # bradley_terry, log_exp or eurus
  margin: 0.0  # that the chosen score is to win by, where a row has none of its own
  centre_coef: 0.0  # weight of the squared sum of a pair's scores, such as 0.01
optimizer:
  lr: ${rlhf.if:${model.lora.rank},1.0e-4,1.0e-5}
