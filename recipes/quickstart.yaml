# Teaches SmolLM2-135M-Instruct to answer "What is 57 + 28?" correctly within 16 tokens. Minutes on two CPU cores.
defaults:
  - algorithm: grpo
  - model: smollm135m
  - data: addition
  - reward: math

data:
  eval_rows: 128
reward:
  math:
    require_finished: true
generator:
  max_new_tokens: 16
train:
  steps: 30
  batch_size: 4
optimizer:
  lr: 1.0e-5
