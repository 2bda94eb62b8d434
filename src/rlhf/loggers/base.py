"""What every option of the `logger` group provides."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

from rlhf.protocols import Logger
from rlhf.settings import Settings
from rlhf.types import Metrics


@dataclass(frozen=True)
class LoggedRun:
    folder: Path
    config: str  # the text of config.yaml
    steps: int
    resumed_step: int | None  # what came after it will be logged again

    def is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step in (1, self.steps)

    def due_numbers(self, step: int, every: int, metrics: Metrics) -> dict[str, float]:
        """An evaluation is always due."""
        is_due = self.is_due(step, every) or "time/eval" in metrics
        return {name: float(value) for name, value in metrics.items() if is_due and value is not None}


class LoggerSettings(Settings):
    @property
    def seconds_to_close(self) -> float:
        return 30.0

    @abstractmethod
    def build(self, run: LoggedRun) -> Logger: ...
