# @package logger.console
_target_: rlhf.train.console.ConsoleSettings
