defaults:
  - grpo
  - _self_

resample_rounds: 3
penalize_overlong: true
clip_high: 0.28
mini_batches: 4
