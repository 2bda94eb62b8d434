# IPO for Qwen2.5-7B-Instruct on UltraFeedback. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: ipo
  - model: qwen7b
  - data: ultrafeedback

data:
  max_tokens: 2048
train:
  batch_size: 128
optimizer:
  lr: 5.0e-7
  schedule: cosine
  warmup_steps: 20
