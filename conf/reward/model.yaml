# @package reward.model
_target_: rlhf.rewards.model.ModelRewardSettings
kind: model  # a sequence classifier of transformers, or a reward model of OpenRLHF or Compose-RL
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
path: ???  # Hub name or folder
revision: null  # Hub branch, tag or commit
label: null  # of a classifier with several: the one whose log-odds are the reward
probability: false  # the reward is the sigmoid of the score
text: auto  # what the model reads: chat (in its own template), transcript (as the policy saw it), plain or response
granularity: response  # response; or sentence or subsentence, each of which is scored and paid at its last token
max_tokens: null  # keep only so many from the end of a longer text, and count it; null: one past the model's context is an error
precision: auto  # fp32, bf16, or auto (bf16 on a GPU that has it)
micro_batch_tokens: 4096  # tokens a forward pass
offload: false  # keep the model in host memory between steps
