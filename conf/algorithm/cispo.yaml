defaults:
  - grpo
  - _self_

loss: cispo
clip_low: 1.0
clip_high: 4.0
mini_batches: 4
