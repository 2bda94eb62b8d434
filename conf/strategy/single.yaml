_target_: rlhf.strategies.single.SingleSettings
precision: auto  # of compute: fp32, bf16, fp16, or auto (bf16 on a GPU that has it, else fp32). Master weights are fp32
