# @package reward.length_penalty
_target_: rlhf.rewards.length.LengthPenaltySettings
kind: length_penalty  # DAPO's overlong penalty, falling from 0 to -1 over the last tokens allowed
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
buffer_tokens: null  # how many, before generator.max_new_tokens; null: a fifth of it
