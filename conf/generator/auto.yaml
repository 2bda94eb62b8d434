# vllm where it is installed and a GPU is present, else hf.
defaults:
  - hf
  - vllm
  - _self_

_target_: rlhf.generators.vllm.AutoSettings
