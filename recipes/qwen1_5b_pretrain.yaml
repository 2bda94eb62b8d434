# Goes on pretraining the base model Qwen2.5-1.5B on text from Wikipedia. For one GPU of 80 GB.
defaults:
  - algorithm: pretrain
  - data: wikitext

model:
  path: Qwen/Qwen2.5-1.5B
train:
  batch_size: 256
optimizer:
  lr: 2.0e-5
  schedule: cosine
  warmup_steps: 10
