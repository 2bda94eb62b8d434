# @package _global_
defaults:
  - override /algorithm: rloo
  - override /data: addition

generator:
  max_new_tokens: 16
optimizer:
  lr: 1.0e-5
train:
  steps: 20
hydra:
  run:
    dir: outputs/sums/seed-${seed}
