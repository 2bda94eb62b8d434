# @package _global_
defaults:
  - override /data: environment
  - override /reward: environment

environment:
  _target_: rlhf.environments.openenv.OpenEnvSettings
  url: ???  # of an OpenEnv server, such as http://localhost:8000
  api_key_env: null  # the variable that holds the server's bearer token, such as HF_TOKEN
  kwargs: {}  # arguments of the server's reset, besides the seed; a row's column reset adds to them
  observation_fields: null  # the fields that the model reads; null: all that aren't empty, but for metadata
  max_turns: 8  # of the model, in an episode
  max_turn_tokens: null  # longest turn; generator.max_new_tokens bounds the whole episode, with what it observes
  concurrency: 32  # sessions that each process opens at a time
  timeout_seconds: 600  # a call that takes longer fails its episode; null: no limit
  max_failed_share: 0  # of a step's episodes, which may raise or time out and are then left out; any more stop the run
