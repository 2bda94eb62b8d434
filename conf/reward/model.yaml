# @package reward.model
_target_: rlhf.rewards.model.ModelRewardSettings
kind: model  # a reward model, classifier or process reward model: ours, transformers', OpenRLHF's or Compose-RL's
weight: 1.0  # in the sum of rewards
clip: null  # [lowest,highest] of this reward, before its weight
normalize: false  # train on it less its mean and over its standard deviation, both of the whole step
path: ???  # Hub name or folder
revision: null  # Hub branch, tag or commit
trust_remote_code: false  # run the Python code that comes with the model
label: null  # of a classifier with several: the one whose log-odds are the reward
probability: false  # the reward is the sigmoid of the score
text: auto  # what the model reads: chat (in its own template), transcript (as the policy saw it), joined, plain or response
answer_only: false  # the model reads the answer without the reasoning; reasoning that was never closed leaves an empty answer
granularity: response  # response; or sentence, subsentence or a process reward model's step, each of which is scored and paid at its last token
standardize: auto  # by the mean and std that the model stores; auto: for OpenRLHF's and Compose-RL's models
steps: min  # a process reward model's score of a response, from its steps': min, mean, last or product
step_separator: null  # null: the one it was trained with, or a newline
max_tokens: null  # keep only so many from the end of a longer text, and count it; null: one past the model's context is an error
precision: auto  # fp32, bf16, or auto (bf16 on a GPU that has it)
micro_batch_tokens: 4096  # tokens a forward pass
offload: false  # keep the model in host memory between steps
