# @package reward.bad_ending
_target_: rlhf.rewards.length.BadEndingSettings
kind: bad_ending  # -1 for a response that was cut off, in place of its other rewards
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
