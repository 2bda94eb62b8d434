"""`logger=tensorboard` writes the metrics to tensorboard/ in the run's folder."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import PositiveInt, model_validator

from rlhf.errors import require
from rlhf.loggers.base import LoggedRun, LoggerSettings
from rlhf.types import Metrics

_SUFFIX = ".rlhf"  # tells our event files from any that the user's own code writes


class TensorBoardSettings(LoggerSettings):
    """The `logger.tensorboard` keys."""

    every: PositiveInt

    @model_validator(mode="after")
    def _is_installed(self) -> Self:
        require("tensorboard", "tensorboard", "logger=tensorboard")
        return self

    def build(self, run: LoggedRun) -> "TensorBoardLogger":
        return TensorBoardLogger(run, self.every)


class TensorBoardLogger:
    """Logs scalars through torch's `SummaryWriter`, so that each step shows once even after a resume."""

    def __init__(self, run: LoggedRun, every: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # needs the tensorboard extra

        self._run, self._every = run, every
        folder = run.folder / "tensorboard"
        if run.resumed_step is None:
            for path in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                path.unlink()
        # `purge_step` has TensorBoard forget what earlier files hold from that step on.
        first_step = 0 if run.resumed_step is None else run.resumed_step + 1
        self._writer = SummaryWriter(str(folder), purge_step=first_step, filename_suffix=_SUFFIX)

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        for name, value in self._run.metrics_to_log(step, self._every, metrics).items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()
