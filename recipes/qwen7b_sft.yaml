# Fine-tunes Qwen2.5-7B-Instruct on every assistant turn of multi-turn chats. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: sft
  - model: qwen7b

data:
  train: trl-lib/Capybara
  holdout: 200
  max_tokens: 4096
  overlong: truncate
train:
  batch_size: 128
  epochs: 2
optimizer:
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 10
