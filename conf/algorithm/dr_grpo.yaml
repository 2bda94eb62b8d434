defaults:
  - grpo
  - _self_

advantage: centred
reduction: constant
