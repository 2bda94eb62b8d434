# Teaches SmolLM2-135M-Instruct to call a calculator for three-digit products. Minutes on two CPU cores.
defaults:
  - algorithm: grpo
  - model: smollm135m
  - data: multiplication
  - environment: agent
  - reward: math

environment:
  path: rlhf.conf.recipe.calculator_agent:solve  # calculator_agent.py, beside this file
  max_turns: 2
  max_turn_tokens: 48
reward:
  math:
    require_finished: true
generator:
  max_new_tokens: 96
train:
  steps: 40
  batch_size: 4
optimizer:
  lr: 1.0e-5
  schedule: linear
