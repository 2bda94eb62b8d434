# Teaches SmolVLM-256M-Instruct to count 1 to 7 drawn shapes. Under half an hour on two CPU cores.
defaults:
  - algorithm: grpo
  - model: smolvlm256m
  - data: counting
  - reward: math

model:
  processor_kwargs:
    do_image_splitting: false  # one tile of 64 tokens a picture, and not 17
generator:
  max_new_tokens: 4
  temperature: 1.5  # the model is sure of its wrong counts, and would seldom try others
eval:
  top_k: 1
train:
  steps: 54
  batch_size: 8
optimizer:
  lr: 1.0e-5
  schedule: linear
