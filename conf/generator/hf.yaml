_target_: rlhf.generators.hf.HFGeneratorSettings
max_rows: 256  # responses decoded at once
max_cache_tokens: 81920  # tokens of keys and values held at once
