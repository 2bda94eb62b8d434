"""The base class of every logger's settings, and what a logger is told about its run."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

from rlhf.protocols import Logger
from rlhf.settings import Settings
from rlhf.types import Metrics


@dataclass(frozen=True)
class LoggedRun:
    """What a logger knows about the run that it logs."""

    folder: Path
    config: str  # the text of config.yaml
    steps: int
    resumed_step: int | None  # None for a fresh start; later steps that were logged before are logged again

    def is_due(self, step: int, every: int) -> bool:
        """Says whether a logger with the interval `every` logs this step. The first and last step always are."""
        return step % every == 0 or step in (1, self.steps)

    def metrics_to_log(self, step: int, every: int, metrics: Metrics) -> dict[str, float]:
        """Returns the metrics that have a value, or none if the step isn't due. An evaluation is always due."""
        is_due = self.is_due(step, every) or "time/eval" in metrics
        return {name: float(value) for name, value in metrics.items() if is_due and value is not None}


class LoggerSettings(Settings):
    """The settings of one option of the `logger` group."""

    @property
    def seconds_to_close(self) -> float:
        """How long a finished run waits for the logger to close."""
        return 30.0

    @abstractmethod
    def build(self, run: LoggedRun) -> Logger:
        """Starts the logger. This is called on the first rank only, in the logger's own thread."""
