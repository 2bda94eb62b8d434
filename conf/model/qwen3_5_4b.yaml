path: Qwen/Qwen3.5-4B
