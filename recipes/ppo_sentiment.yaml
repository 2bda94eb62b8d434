# Classic RLHF: PPO teaches distilgpt2 to finish film reviews kindly, as a sentiment classifier judges them.
defaults:
  - algorithm: ppo
  - data: review_openings
  - reward: model

model:
  path: distilbert/distilgpt2
  gradient_checkpointing: false
reward:
  model:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    probability: true
algorithm:
  update_epochs: 1
  kl:
    coef: 0.05
generator:
  max_new_tokens: 16
eval:
  samples: 4
train:
  steps: 30
  batch_size: 8
  eval_every: 10
optimizer:
  lr: 2.0e-5
