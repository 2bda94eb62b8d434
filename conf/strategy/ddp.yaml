defaults:
  - single
  - _self_

_target_: rlhf.strategies.ddp.DDPSettings
context_parallel: 1  # ranks that share each sequence, which divides its activations among them
