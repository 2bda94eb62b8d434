# @package reward.function
_target_: rlhf.rewards.function.FunctionSettings
kind: function  # your own Python function, with TRL's signature
weight: 1.0  # in the sum of rewards
path: ???  # file.py:name or package.module:name
