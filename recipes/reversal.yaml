# Second of two stages: GRPO teaches the first one's model to reverse a list of words, which it was never shown.
defaults:
  - algorithm: grpo
  - data: reversed_words
  - reward: function

model:
  path: outputs/reversal_sft/model
reward:
  function:
    path: rlhf.conf.recipe.reversal:score  # reversal.py, beside this file
generator:
  max_new_tokens: 10
eval:
  top_k: 1
train:
  steps: 30
  batch_size: 8
  eval_every: 10
optimizer:
  lr: 3.0e-5
  schedule: linear
