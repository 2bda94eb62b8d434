# DPO on your own pairs of up to 65,536 tokens, each spread over all GPUs. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: dpo
  - model: llama8b
  - strategy: fsdp

algorithm:
  reference:
    cache: true
data:
  train: ???
  max_tokens: 65536
cluster:
  processes: 8
strategy:
  context_parallel: 8
train:
  batch_size: 16
optimizer:
  lr: 5.0e-7
  schedule: cosine
  warmup_steps: 20
