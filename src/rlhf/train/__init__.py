"""Puts a run together and trains it. `assembly.py` builds the parts, and `loop.py` is the training loop."""
