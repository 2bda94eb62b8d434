# Second of three stages: the first one's model learns to score a kind review above a harsh one.
defaults:
  - algorithm: reward_model
  - data: review_pairs

model:
  path: outputs/reviews_sft/model
algorithm:
  centre_coef: 0.01
train:
  steps: 30
optimizer:
  lr: 1.0e-4
  schedule: linear
output_dir: outputs/reviews_reward_model
