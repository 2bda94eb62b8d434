"""Generators, which sample completions: `hf.py` with the transformers model, and `vllm.py` with vLLM."""
