# @package logger.tensorboard
_target_: rlhf.loggers.tensorboard.TensorBoardSettings
every: 1  # steps between logs of the metrics; the first step, the last and every evaluation are logged too
