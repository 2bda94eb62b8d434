# First of two stages: SmolLM2-135M-Instruct learns the format of `recipe=reversal`, from words in a random order.
defaults:
  - algorithm: sft
  - model: smollm135m
  - data: shuffled_words

data:
  eval_rows: 32
train:
  steps: 64
optimizer:
  lr: 1.0e-4
  schedule: linear
output_dir: outputs/reversal_sft
