# GRPO for gpt-oss-20b on GSM8K, dequantised from MXFP4. Sized for one node of 8 GPUs of 80 GB, which trainer and
# engines share.
defaults:
  - algorithm: grpo
  - model: gpt_oss_20b
  - data: gsm8k
  - generator: vllm

model:
  save_dtype: bf16
generator:
  max_new_tokens: 2048
train:
  batch_size: 128
  eval_every: 20
