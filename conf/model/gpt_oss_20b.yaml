path: openai/gpt-oss-20b
