_target_: rlhf.generators.hf.HFGeneratorSettings
max_rows: 256  # responses that hf decodes at once
max_cache_tokens: 81920  # tokens of keys and values that hf holds at once
