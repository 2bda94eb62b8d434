# GRPO with LoRA for Qwen3.5-4B on GSM8K. Sized for one GPU of 80 GB, which trainer and engine share.
defaults:
  - algorithm: grpo
  - model: qwen3_5_4b
  - data: gsm8k
  - generator: vllm

model:
  save_dtype: original
  lora:
    rank: 32
generator:
  max_new_tokens: 2048
cluster:
  processes: 1
train:
  batch_size: 32
  eval_every: 20
