_target_: rlhf.strategies.single.SingleSettings
precision: auto  # of compute: fp32, bf16, or auto (bf16 on a GPU that has it). Master weights are always fp32
