defaults:
  - ddp
  - _self_

_target_: rlhf.strategies.deepspeed.DeepSpeedSettings
stage: 2  # ZeRO shards 1: the optimizer state, 2: gradients too, 3: weights too
offload_optimizer: false  # keep the optimizer and its state in host memory
offload_parameters: false  # keep weights and frozen models in host memory; needs stage 3
