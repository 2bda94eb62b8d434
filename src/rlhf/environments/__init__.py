"""Environments, which answer the model between the turns of an episode: `tools.py` and `custom.py`."""
