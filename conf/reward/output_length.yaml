# @package reward.output_length
_target_: rlhf.rewards.length.OutputLengthSettings
kind: output_length  # the response's tokens over generator.max_new_tokens
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
