# @package _global_
defaults:
  - override /reward: environment

environment:
  _target_: rlhf.environments.custom.CustomSettings
  path: ???  # file.py:Class, an rlhf.agent.Environment or an OpenRLHF agent
  kwargs: {}  # keyword arguments of the class
  max_turns: 8  # of the model, in an episode
  max_turn_tokens: null  # longest turn; generator.max_new_tokens bounds the whole episode, with what it observes
  concurrency: 32  # episodes whose code runs at a time in each process; 1 keeps it on the main thread
  timeout_seconds: 600  # a call that takes longer stops the run; null: no limit
