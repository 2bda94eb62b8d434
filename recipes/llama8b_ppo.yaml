# PPO for Llama-3.1-8B-Instruct with a reward model. Sized for one node of 8 GPUs of 80 GB, which all models share.
defaults:
  - algorithm: ppo
  - model: llama8b
  - reward: model
  - generator: vllm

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
train:
  batch_size: 512
optimizer:
  lr: 5.0e-7
