# @package _global_
defaults:
  - override /data: environment
  - override /reward: environment

environment:
  _target_: rlhf.environments.verifiers.VerifiersSettings
  id: ???  # an installed environment of the verifiers package
  kwargs: {}  # its taskset's settings, such as split; for a classic environment, the arguments of load_environment
  eval_kwargs: {}  # what differs from kwargs for the tasks to evaluate on, such as split; empty: its own evaluation set, if any
  config: {}  # the rest of verifiers' env block, such as agent.runtime.type and agent.harness.id
  max_tasks: null  # only the first so many are loaded; null: all, or 10,000 of an endless taskset
  max_turns: 32  # calls of the model, in an episode
  max_turn_tokens: null  # longest reply; generator.max_new_tokens bounds what follows a conversation's opening
  concurrency: 32  # episodes that are open at a time in each process
  timeout_seconds: 600  # an environment that goes longer without calling the model fails its episode; null: no limit
  max_failed_share: 0  # of a step's episodes, which may raise or time out and are then left out; any more stop the run
