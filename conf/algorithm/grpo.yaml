_target_: rlhf.algorithms.policy_gradient.PolicyGradientSettings
group_size: 8  # responses a prompt
resample_rounds: 0  # further batches that a step may draw, to replace groups with equal rewards
curriculum:
  weight: 1.0  # chance that a prompt is drawn in its turn if its latest group's rewards were all equal; 1: no curriculum
penalize_overlong: false  # add reward.length_penalty, unless the rewards have one
advantage: standardised  # a reward against its group's: standardised, centred or leave_one_out; just the reward; or your own, as file.py:name
gamma: 1.0  # discount from one token to the next
whiten: false  # scale the advantages of the step's tokens to mean 0 and variance 1
loss: ppo  # ppo (a clipped ratio per token), gspo (one per response), cispo (a clipped weight) or your own, as file.py:name
clip_low: 0.2  # the probability ratio is clipped at 1 - clip_low
clip_high: 0.2  # and at 1 + clip_high
dual_clip: null  # where the advantage is negative, the ratio is also capped at this, such as 3
entropy_coef: 0.0  # weight of the entropy bonus
reduction: tokens  # the mean over tokens; or over responses, of their mean (responses), their sum, or their sum / max_new_tokens (constant)
update_epochs: 1  # epochs over each rollout
mini_batches: 1  # updates per epoch
max_update_kl: null  # skip a rollout's later epochs once one's update_kl is above this
max_staleness: 0  # steps that rollouts may lag behind the weights; 0 is synchronous
correction: ${rlhf.if:${algorithm.max_staleness},truncate,none}  # importance weights for the sampler's gap: none, truncate, mask or mask_response
correction_range: [0.5, 5.0]  # that weights are held to, or outside which they are 0
ema_decay: null  # also keep a moving average of the weights, with this decay a step
kl:
  coef: 0.0  # weight of the KL term; 0 loads no reference model
  estimator: k3  # k1, k2, k3 or k3_offpolicy
  placement: loss  # loss or reward
  controller: fixed  # moves coef after each step: fixed, adaptive, pid or ball
  target: null  # the mean KL a token that a controller aims at
  horizon: 10000  # responses over which a controller acts
  lr: 1.0e-3  # of pid and ball
reference:
  path: null  # null: the model that the run started from
  revision: null  # Hub branch, tag or commit
pretrain:
  data: null  # documents whose language-model loss is added to each update, given like data.train
  coef: 0.05  # that loss's weight
  batch_size: 8  # pieces of documents an update
  max_tokens: 1024  # of a piece
