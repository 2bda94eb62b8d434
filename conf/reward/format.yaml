# @package reward.format
_target_: rlhf.rewards.format.FormatSettings
kind: format  # 1 if the response has the wanted form, else 0
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
style: boxed  # boxed, gsm8k or think
pattern: null  # a regular expression to search for instead
