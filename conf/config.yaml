# The comment after a key is its text in --help.
defaults:
  - _self_
  - model: smollm135m
  - data: gsm8k
  - reward: math
  - algorithm: grpo
  - environment: none
  - strategy: auto
  - generator: auto
  - cluster: local
  - logger: console

model:
  path: ???  # Hub name or folder
  revision: null  # Hub branch, tag or commit
  gradient_checkpointing: auto  # true, false, or selective (recompute all but matrix products); auto: true on a GPU, else selective
  kernels:  # auto: on a GPU, the first named that is installed and agrees with the model's own forward pass; else torch
    head: auto  # log-probs and entropy: triton, torch or liger
    attention: auto  # over packed rows: flash_attn, varlen (torch's own flash attention) or torch
    layers: auto  # RMSNorm, RoPE and SwiGLU: liger or torch
    decoding: auto  # the HF generator's attention: triton, which allows CUDA graphs, or torch
  lora:
    rank: 0  # 0 trains every weight; above 0, only a LoRA adapter of this rank
    alpha: 32  # the adapter's output is scaled by alpha / rank
    target_modules: null  # endings of the adapted layers' names, such as [q_proj,v_proj]; null: every linear layer but the head
    quantize: false  # QLoRA: the frozen linear layers are held in 4 bits

data:
  train: ???  # JSONL file, Hub name, or a folder laid out like a Hub data set
  subset: null  # Hub subset of data.train
  split: null  # Hub split of data.train; null: train
  eval: null  # held-out data, given like data.train, or several sets as {name: source}
  eval_subset: null  # Hub subset of data.eval
  eval_split: null  # Hub split of data.eval; null: test
  eval_rows: null  # evaluate on the first so many rows of each set; null: all
  columns:
    prompt: null  # null: prompt, question or problem
    label: null  # null: label, answer or solution
    completion: null  # for algorithm=score; null: completion, response or output
  chat_template: auto  # auto (the model's, never applied twice), none, or a Jinja file
  chat_template_kwargs: {}  # the template's arguments, such as enable_thinking
  max_prompt_tokens: null  # longer prompts are dropped and counted; null: whatever fits the model's context

generator:
  max_new_tokens: 512  # longest response
  temperature: 1.0  # also applied to the trainer's log-probs
  top_p: 1.0  # 1: off
  top_k: null  # null or 0: off
  stop: []  # texts that end a response; on the command line, \n is a newline
  eos_token_ids: null  # ids that end a response; null: all that the model's files name
  placement: auto  # shared (on the trainer's devices) or own; auto: own if algorithm.max_staleness is above 0
  engines: null  # how many, of vLLM or placed on their own; null: as many as their GPUs hold, or without GPUs one a process
  max_restarts: 3  # of a rank's engines, after they die
  max_gap: auto  # an engine's sampler_gap above this stops the run; auto: 0.01 in fp32, 0.2 in bf16, 0.5 when running ahead

eval:
  samples: 1  # responses to each held-out prompt; above 1, pass@k is logged too
  pass_reward: 1.0  # the least reward that pass@k counts as a pass
  max_new_tokens: null  # null: generator.max_new_tokens
  temperature: null  # null: generator.temperature
  top_p: null  # null: generator.top_p
  top_k: null  # 1 is greedy, and 0 is off; null: generator.top_k

train:
  steps: null  # wins over epochs, and the data repeats as needed
  epochs: 1  # passes over the data
  batch_size: 16  # prompts a step
  micro_batch_tokens: auto  # tokens a forward pass; changes memory and speed, never the result
  eval_every: 100  # steps between evaluations, besides one before the first step and one after the last
  sample_groups: 8  # groups of each step that go to samples.jsonl

optimizer:
  lr: ${rlhf.if:${model.lora.rank},1.0e-5,1.0e-6}  # AdamW's peak learning rate; by default ten times higher with LoRA
  schedule: constant  # constant, linear or cosine, after the warm-up
  warmup_steps: 0  # steps of linear warm-up
  betas: [0.9, 0.999]  # decay of Adam's two moments
  eps: 1.0e-8  # added to Adam's divisor
  weight_decay: 0.0  # on matrices only
  max_grad_norm: 1.0  # null: no clipping

checkpoint:
  every: null  # steps between checkpoints; the last step is always saved
  every_minutes: 30  # time between checkpoints; null: by steps only
  keep: 2  # newest checkpoints kept; null: all
  keep_best: null  # an evaluation metric, such as eval/reward, whose best step is saved and kept as well
  lower_is_better: null  # of keep_best; null: if its name ends in loss
  allow_changes: false  # resume although settings or data that shape the run have changed

seed: 0  # decides the order of the data and every sample
deterministic: false  # use only reproducible kernels, which on a GPU are slower
output_dir: null  # null: a new, dated folder under outputs/. The same command with the same folder resumes
