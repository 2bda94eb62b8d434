# @package reward.function
_target_: rlhf.rewards.function.FunctionSettings
kind: function  # your own Python function, written as for TRL, OpenRLHF or verl
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
path: ???  # file.py:name or package.module:name
kwargs: {}  # more keyword arguments for every call, like verl's reward_kwargs
concurrency: 16  # calls at a time in each process, of an async function that takes one response
timeout_seconds: 1800  # a call that takes longer has failed; null: no limit
fallback: null  # for a response whose scoring fails: a number, or skip; null stops the run
