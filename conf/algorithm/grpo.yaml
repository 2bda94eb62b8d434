_target_: rlhf.algorithms.grpo.GRPOSettings
group_size: 8  # responses a prompt, at least 2
update_epochs: 1  # passes over each rollout
mini_batches: 1  # updates a pass
clip_low: 0.2  # the probability ratio is clipped at 1 - clip_low
clip_high: 0.2  # and at 1 + clip_high
kl:
  coef: 0.0  # weight of the KL term; 0 loads no reference model
reference:
  path: null  # null: the model that the run started from
  revision: null  # Hub branch, tag or commit
