# Six rounds of DPO on right and wrong answers of Qwen2.5-7B-Instruct to GSM8K. For one node of 8 GPUs of 80 GB.
defaults:
  - algorithm: iterative_dpo
  - model: qwen7b
  - data: gsm8k
  - reward: math

algorithm:
  sft_coef: 0.2
train:
  steps: 6
  batch_size: 2048
optimizer:
  lr: 5.0e-7
