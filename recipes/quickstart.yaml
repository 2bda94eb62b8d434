# Teaches SmolLM2-135M-Instruct to answer "What is 17 + 8?" correctly within 16 tokens. Minutes on two CPU cores.
defaults:
  - algorithm: grpo
  - model: smollm135m
  - data: addition
  - reward: math

reward:
  math:
    require_finished: true
generator:
  max_new_tokens: 16
  temperature: 0.7
train:
  steps: 28
  batch_size: 4
optimizer:
  lr: 1.0e-5
  schedule: linear
