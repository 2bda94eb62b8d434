# A reward model from Qwen2.5-7B-Instruct, with scores centred on 0. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: reward_model
  - model: qwen7b
  - data: ultrafeedback

algorithm:
  centre_coef: 0.01
data:
  max_tokens: 2048
train:
  batch_size: 128
optimizer:
  lr: 5.0e-6
  schedule: cosine
  warmup_steps: 20
