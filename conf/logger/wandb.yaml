# @package logger.wandb
_target_: rlhf.loggers.wandb.WandbSettings
project: null  # null: $WANDB_PROJECT, or rlhf
entity: null  # user or team; null: $WANDB_ENTITY, or the account's default
name: null  # null: $WANDB_NAME, or the name of the run's folder
group: null  # null: in a sweep, the name of the sweep's folder
every: 1  # steps between logs of the metrics; the first step, the last and every evaluation are logged too
samples_every: 50  # steps between tables of samples; the first step and the last get one too
samples: 64  # most responses in a table; 0 sends no samples
finish_seconds: 120  # that a finished run waits for the upload
