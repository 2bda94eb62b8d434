train: openai/gsm8k
subset: main
eval: openai/gsm8k
eval_subset: main
