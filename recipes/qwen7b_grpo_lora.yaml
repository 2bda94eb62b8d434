# GRPO with LoRA for Qwen2.5-7B-Instruct on GSM8K. Sized for one GPU of 80 GB, which trainer and engine share.
defaults:
  - algorithm: grpo
  - model: qwen7b
  - data: gsm8k
  - generator: vllm

model:
  lora:
    rank: 32
generator:
  max_new_tokens: 1024
cluster:
  processes: 1
train:
  batch_size: 32
  eval_every: 50
