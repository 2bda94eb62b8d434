# single for one process, else fsdp.
defaults:
  - fsdp
  - _self_

_target_: rlhf.strategies.fsdp.AutoSettings
