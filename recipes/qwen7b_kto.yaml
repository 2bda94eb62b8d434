# KTO for Qwen2.5-7B-Instruct, on replies that are labelled good or bad. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: kto
  - model: qwen7b
  - data: kto_mix

data:
  max_tokens: 2048
train:
  batch_size: 64
optimizer:
  lr: 5.0e-7
  schedule: cosine
  warmup_steps: 20
