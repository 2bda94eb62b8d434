# @package reward.math
_target_: rlhf.rewards.math.MathSettings
kind: math  # 1 if the final answer equals the label's, else 0
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
require_finished: false  # a response that was cut off earns 0
timeout_seconds: 5.0  # an answer that takes longer to check earns 0, and is counted
