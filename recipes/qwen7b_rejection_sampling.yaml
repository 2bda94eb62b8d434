# Six rounds in which Qwen2.5-7B-Instruct learns its own right answers to GSM8K. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: rejection_sampling
  - model: qwen7b
  - data: gsm8k
  - reward: math

algorithm:
  min_reward: 1.0
  mini_batches: 16
train:
  steps: 6
  batch_size: 2048
optimizer:
  lr: 2.0e-6
