defaults:
  - ddp
  - _self_

_target_: rlhf.strategies.fsdp.FSDPSettings
shard_size: null  # ranks that share one copy of the model; null: those of a node if that fits on its GPUs, and else all
offload: false  # keep weights, gradients, optimizer state and frozen models in host memory
tensor_parallel: 1  # ranks that split the heads of attention and the width of each MLP, and share each sequence
expert_parallel: 1  # ranks that split the experts of a mixture, and send each token to the rank that has its expert
sync_gradients: auto  # after each pass, or once an update, which holds the whole gradient; auto: once if that fits on GPUs
