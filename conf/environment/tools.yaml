_target_: rlhf.environments.tools.ToolsSettings
tools: ???  # functions that the model may call, as [file.py:name,package.module:name]
max_turns: 8  # of the model, in an episode
max_turn_tokens: null  # longest turn; generator.max_new_tokens bounds the whole episode, with what it observes
concurrency: 32  # episodes that are open at a time in each process; 1 keeps plain code on the main thread
timeout_seconds: 600  # a call that takes longer fails its episode; null: no limit
max_failed_share: 0  # of a step's episodes, which may raise or time out and are then left out; any more stop the run
