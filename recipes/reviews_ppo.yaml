# Last of three stages: PPO trains the first one's model, with the second one's as its reward and its critic's start.
defaults:
  - algorithm: ppo
  - data: review_openings
  - reward: model

model:
  path: outputs/reviews_sft/model
reward:
  model:
    path: outputs/reviews_reward_model/model
algorithm:
  update_epochs: 1
  kl:
    coef: 0.05
  critic:
    path: outputs/reviews_reward_model/model
generator:
  max_new_tokens: 12
eval:
  samples: 2
train:
  steps: 10
  batch_size: 8
optimizer:
  lr: 2.0e-5
output_dir: outputs/reviews_ppo
