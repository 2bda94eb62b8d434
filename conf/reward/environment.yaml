# @package reward.environment
_target_: rlhf.rewards.environment.EnvironmentRewardSettings
kind: environment  # the sum of what an episode's steps paid
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
