# @package _global_
defaults:
  - override /reward: environment

environment:
  _target_: rlhf.environments.agent.AgentSettings
  path: ???  # file.py:name, a function of a task and an rlhf.agent.LLM that returns the episode's reward
  kwargs: {}  # more keyword arguments of the function
  max_turns: 32  # calls of the model, in an episode
  max_turn_tokens: null  # longest reply; generator.max_new_tokens bounds what follows a conversation's opening
  concurrency: 32  # episodes that are open at a time in each process
  timeout_seconds: 600  # an agent that goes longer without calling the model fails its episode; null: no limit
  max_failed_share: 0  # of a step's episodes, which may raise or time out and are then left out; any more stop the run
