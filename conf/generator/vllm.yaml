_target_: rlhf.generators.vllm.VLLMSettings
tensor_parallel: null  # GPUs of an engine; null: the fewest on which the weights take half of its memory
transfer: auto  # of the weights; auto: CUDA IPC or NCCL between GPUs; host: through host memory, which is slower
options: {}  # more arguments of vLLM's engine, such as gpu_memory_utilization
