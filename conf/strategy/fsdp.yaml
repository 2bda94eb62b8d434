defaults:
  - ddp
  - _self_

_target_: rlhf.strategies.fsdp.FSDPSettings
shard_size: null  # ranks that share one copy of the model, such as those of a node (hybrid sharding); null: all
offload: false  # keep weights, gradients, optimizer state and frozen models in host memory
