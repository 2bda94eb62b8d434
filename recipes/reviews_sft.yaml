# First of three stages: distilgpt2 learns to finish film reviews in a few words, kindly or not.
defaults:
  - algorithm: sft
  - data: reviews

model:
  path: distilbert/distilgpt2
train:
  steps: 30
optimizer:
  lr: 1.0e-4
  schedule: linear
output_dir: outputs/reviews_sft
