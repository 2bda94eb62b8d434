# GRPO for Qwen3-30B-A3B on GSM8K. Sized for one node of 8 GPUs of 141 GB, which trainer and engines share,
# with 1 TB of host memory and 1.5 TB of disk.
defaults:
  - algorithm: grpo
  - model: qwen3_30b_a3b
  - data: gsm8k
  - generator: vllm

model:
  save_dtype: original
generator:
  max_new_tokens: 2048
train:
  batch_size: 128
  eval_every: 20
