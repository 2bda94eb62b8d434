# @package reward.format
_target_: rlhf.rewards.format.FormatSettings
kind: format  # 1 if the response has the wanted form, else 0
weight: 1.0  # in the sum of rewards
style: boxed  # boxed, gsm8k or think
pattern: null  # a regular expression to search for instead
