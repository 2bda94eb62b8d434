# PPO for Llama-3.1-70B-Instruct with a reward model. Sized for 8 Slurm nodes, each with 8 GPUs of 80 GB and 1 TB of
# host memory, which all models share, and 6 TB of disk for the run.
defaults:
  - algorithm: ppo
  - reward: model
  - generator: vllm
  - cluster: slurm

model:
  path: meta-llama/Llama-3.1-70B-Instruct
data:
  train: trl-lib/ultrafeedback-prompt
  max_prompt_tokens: 1024
reward:
  model:
    path: Skywork/Skywork-Reward-Llama-3.1-8B-v0.2
    normalize: true
    offload: true
algorithm:
  group_size: 1
  update_epochs: 1
  mini_batches: 4
  critic:
    warmup_steps: 5
generator:
  max_new_tokens: 1024
  tensor_parallel: 8
train:
  batch_size: 1024
  micro_batch_tokens: 4096
optimizer:
  lr: 5.0e-7
cluster:
  nodes: 8
  gpus_per_node: 8
  save_seconds: 1800
  stall_minutes: 30
  options:
    mem: 0
