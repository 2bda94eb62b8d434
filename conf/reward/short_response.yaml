# @package reward.short_response
_target_: rlhf.rewards.length.ShortResponseSettings
kind: short_response  # -1 for a short response, else 0
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
threshold_tokens: 10  # a response of at most so many tokens is short
