# Asynchronous DAPO for Qwen2.5-32B-Instruct. Sized for 4 Slurm nodes of 8 GPUs of 80 GB. On each, 4 GPUs train and 4
# run an engine.
defaults:
  - algorithm: dapo
  - generator: vllm
  - cluster: slurm

model:
  path: Qwen/Qwen2.5-32B-Instruct
data:
  train: open-r1/DAPO-Math-17k-Processed
  subset: en
algorithm:
  group_size: 16
  max_staleness: 1
generator:
  max_new_tokens: 8192
  tensor_parallel: 4
train:
  batch_size: 128
  micro_batch_tokens: 10240
  steps: 400
optimizer:
  warmup_steps: 20
cluster:
  nodes: 4
  gpus_per_node: 8
  save_seconds: 1800
  stall_minutes: 30
  options:
    mem: 0
