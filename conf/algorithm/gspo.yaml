defaults:
  - grpo
  - _self_

loss: gspo
clip_low: 3.0e-4
clip_high: 4.0e-4
reduction: responses
mini_batches: 4
