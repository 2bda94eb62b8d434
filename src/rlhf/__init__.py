"""Post-training for language models. The entry point is `python -m rlhf.run`."""
