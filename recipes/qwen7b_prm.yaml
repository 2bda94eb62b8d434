# A process reward model from Qwen2.5-7B-Instruct, on Math-Shepherd. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: prm
  - model: qwen7b
  - data: math_shepherd

data:
  max_tokens: 2048
train:
  batch_size: 256
optimizer:
  lr: 2.0e-6
  schedule: cosine
  warmup_steps: 50
