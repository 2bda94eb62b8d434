"""logger=tensorboard"""

from typing import Self

from pydantic import PositiveInt, model_validator

from rlhf.errors import require
from rlhf.loggers.base import LoggedRun, LoggerSettings
from rlhf.protocols import Logger


class TensorBoardSettings(LoggerSettings):
    every: PositiveInt

    @model_validator(mode="after")
    def _usable(self) -> Self:
        require("tensorboard", "tensorboard", "logger=tensorboard")
        return self

    def build(self, run: LoggedRun) -> Logger:
        from rlhf.loggers.tensorboard_events import EventLogger

        return EventLogger(run, self.every)
