"""A rollout samples responses to a step's prompts and scores them. `source.py` is the place to start reading."""
