# @package logger.console
_target_: rlhf.loggers.console.ConsoleSettings
