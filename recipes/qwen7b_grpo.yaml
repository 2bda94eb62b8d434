# GRPO for Qwen2.5-7B-Instruct on GSM8K. Sized for one node of 8 GPUs of 80 GB, which trainer and engines share.
defaults:
  - algorithm: grpo
  - model: qwen7b
  - data: gsm8k
  - generator: vllm

generator:
  max_new_tokens: 1024
train:
  batch_size: 128
  epochs: 2
  eval_every: 20
