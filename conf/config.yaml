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
  - override hydra/output: rlhf
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

model:
  path: ???  # Hub name or folder of a model or an adapter, or another run's checkpoint
  revision: null  # Hub branch, tag or commit
  trust_remote_code: false  # run the Python code that comes with the model, and with a reference, critic or teacher
  save_dtype: fp32  # of the exported model/: fp32, bf16, or original (the type that the model came in)
  gradient_checkpointing: auto  # true, false, or selective (recompute all but matrix products); auto: true, but on a CPU only in passes too long to keep
  balance_loss_coef: 0.0  # weight of the loss that evens out the load on a mixture's experts
  vision: auto  # whether the model is shown images; auto: if it can be, and the data has any
  freeze_vision: true  # false trains the vision tower and its projector too
  processor_kwargs: {}  # changes to the settings of the model's processor, such as do_image_splitting or max_pixels
  image_cache_gb: 2.0  # host memory in each process for a frozen tower's outputs, which are then not computed again
  kernels:  # auto: the first named that can run here and agrees with the model's own forward pass; else torch
    head: auto  # log-probs and entropy: triton, c (for a CPU), torch or liger
    attention: auto  # over packed rows: flash_attn, varlen (torch's own flash attention), c (for a CPU) or torch
    layers: auto  # RMSNorm, RoPE and SwiGLU: liger (for a GPU), c or cpu (for a CPU), or torch
    decoding: auto  # the HF generator's attention: triton or c (for a CPU), which allow a step to be replayed, or torch
    recurrence: auto  # recurrent and convolutional layers: installed (flash-linear-attention, mamba-ssm, causal-conv1d) or torch
  lora:
    rank: 0  # 0 trains every weight; above 0, only a LoRA adapter of this rank
    alpha: 32  # the adapter's output is scaled by alpha / rank
    target_modules: null  # endings of the adapted layers' names, such as [q_proj,v_proj,experts]; null: the decoder's linear layers and experts
    modules_to_save: null  # endings of the names of modules that are trained whole beside the adapter, such as [embed_tokens,lm_head]
    trainable_token_indices: null  # ids of tokens whose rows of the embeddings and the head are trained, such as a new end-of-turn token's
    quantize: false  # QLoRA: the frozen linear layers are held in 4 bits

data:
  train: ???  # file, glob, folder or Hub name, or a list of them
  weights: null  # each listed source's share of an epoch; null: every row once
  subset: null  # subset of a Hub data set or folder in data.train
  split: null  # its split, a workbook's sheet or a list in a JSON object; null: train
  revision: null  # its Hub branch, tag or commit
  eval: null  # held-out data, given like data.train, or several sets as {name: source}
  eval_subset: null  # subset of data.eval
  eval_split: null  # its split, sheet or list; null: test
  eval_revision: null  # its Hub branch, tag or commit
  eval_rows: null  # evaluate on the first so many rows of each set; null: all
  holdout: null  # rows, or a share, split off data.train to evaluate on
  encoding: null  # of text files, such as cp1252 or gbk; null: UTF-8 or UTF-16, as found
  delimiter: null  # between a table's cells, or tab; null: as found
  header: null  # column names for a table that has none, such as [id,label,text]
  columns:  # null: found by its usual names. A nested column is a.b, and an empty name turns a field off
    prompt: null  # text, a chat or token ids
    label: null  # what rewards check against; a reply's verdict; or each step's
    completion: null  # the reply to a prompt
    messages: null  # a whole chat
    input: null  # text that follows the prompt, as in Alpaca
    system: null  # the row's own system prompt
    tools: null  # the tools' JSON schemas
    text: null  # a whole document
    chosen: null  # the better reply
    rejected: null  # the worse reply
    chosen_reward: null  # for the losses rcdpo, rpo and rebel
    rejected_reward: null  # likewise
    margin: null  # by which a reward model is to prefer the chosen reply
    steps: null  # a solution's steps, as a list
    images: null  # a path from the data file, a data URL or an image of datasets; or a list of them
  step_marker: ки  # ends each step, where a solution is one text
  input_template: null  # text round the prompt, which stands as {}; {NAME} is a column
  system_prompt: null  # for rows that have none of their own
  chat_template: auto  # auto (the model's, never applied twice), none, or a Jinja file
  chat_template_kwargs: {}  # the template's arguments, such as enable_thinking
  max_prompt_tokens: null  # longer prompts aren't generated from, and are counted; null: whatever fits the model's context
  max_tokens: null  # longest row to train on, offline; null: the model's context
  overlong: drop  # a longer row: drop, truncate (cut its end) or error. Either is counted in a warning
  max_bad_share: 0.01  # of a source's rows that may be faulty and skipped; past it the run stops
  allow_image_urls: false  # fetch the images that rows give as http or https URLs
  max_image_pixels: 64000000  # a row with a larger image is faulty
  processes: null  # that tokenise; null: one a core, at most 16, and fewer for a small file
  cache_dir: null  # of tokenised data; null: $RLHF_CACHE_DIR, or ~/.cache/rlhf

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
  replay_routing: false  # a mixture of experts is trained with the experts that the sampler took for each token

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
  batch_size: 16  # rows (prompts, pairs) a step, over all processes
  micro_batch_tokens: auto  # tokens a forward pass; changes memory and speed, never the result
  eval_every: 100  # steps between evaluations, besides one before the first step and one after the last
  sample_groups: 8  # groups of each step that go to samples.jsonl
  early_stopping:
    metric: null  # an evaluation metric, such as eval/reward; the run ends when it no longer improves
    patience: 3  # evaluations after the best that it takes
    lower_is_better: null  # null: if its name ends in loss

optimizer:
  kind: adamw  # adamw, muon, adamw_8bit, or a torch optimizer's class, as torch.optim.SGD or file.py:Name
  kwargs: {}  # more arguments for it, such as momentum
  lr: ${rlhf.if:${model.lora.rank},1.0e-5,1.0e-6}  # peak learning rate; by default ten times higher with LoRA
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
  background: auto  # write while training goes on, from a copy in host memory; auto: on GPUs, if that copy fits
  allow_changes: false  # resume although settings or data that shape the run have changed

hub:
  repo: null  # on the Hugging Face Hub, as user/name, to which model/ is pushed with a card when the run ends
  private: true  # whether a repository that doesn't exist yet is made private

memory:
  hardware: null  # the GPU that a dry run plans for, such as h100 or a100-40gb; null: this machine's
  gigabytes: null  # of each device; null: as the hardware has
  check: true  # refuse a run that is estimated not to fit; false tries it all the same

callbacks: []  # your own classes, as file.py:Name, with any of on_step, on_evaluate and on_save
dry_run: false  # check everything, show the data and estimate the memory, but load no weights and submit nothing
seed: 0  # decides the order of the data and every sample
deterministic: false  # use only reproducible kernels, and batch episodes whatever their timing; slower on a GPU and with episodes
sweep_metric: null  # whose last value a job returns to a sweeper; null: the first that is logged of eval/reward, eval/loss, reward and loss
output_dir: null  # null: hydra.run.dir, a new dated folder under outputs/. The same command with the same folder resumes

hydra:
  output_subdir: null  # the run's config.yaml is its record
  job:
    name: rlhf
