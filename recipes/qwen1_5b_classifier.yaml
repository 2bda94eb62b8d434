# Teaches Qwen2.5-1.5B-Instruct to tell good replies from bad. For one GPU of 80 GB.
defaults:
  - algorithm: classifier
  - model: qwen1_5b
  - data: kto_mix

data:
  max_tokens: 2048
train:
  batch_size: 64
optimizer:
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
