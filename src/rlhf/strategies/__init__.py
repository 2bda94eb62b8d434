"""Strategies, which spread a model's weights, gradients and optimizer state over the ranks.

Each `strategy=` option has the module of its name, except `auto`, which is in `fsdp.py`. `learner.py` holds the
training step that they share.
"""
