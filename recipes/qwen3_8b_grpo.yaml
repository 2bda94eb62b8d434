# GRPO for Qwen3-8B on GSM8K. Sized for one node of 8 GPUs of 80 GB, which trainer and engines share.
defaults:
  - algorithm: grpo
  - model: qwen3_8b
  - data: gsm8k
  - generator: vllm

generator:
  max_new_tokens: 2048
train:
  batch_size: 128
  eval_every: 20
