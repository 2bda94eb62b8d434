# Teaches Qwen2.5-1.5B-Instruct the 7B model's distribution over GSM8K's solutions. For one GPU of 80 GB.
defaults:
  - algorithm: distill
  - model: qwen1_5b
  - data: gsm8k

algorithm:
  teacher:
    path: Qwen/Qwen2.5-7B-Instruct
train:
  batch_size: 64
optimizer:
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 10
