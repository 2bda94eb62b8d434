"""`logger=console` prints one line for each step."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from rlhf.loggers.base import LoggedRun, LoggerSettings
from rlhf.redaction import printable
from rlhf.types import Metrics

_PRINTED_METRICS = ("reward", "accuracy", "loss", "kl", "teacher_kl", "grad_norm", "response_length", "constant_groups")
_STEPS_AVERAGED = 10


class ConsoleSettings(LoggerSettings):
    """The settings of `logger=console`, which has no keys."""

    def build(self, run: LoggedRun) -> "ConsoleLogger":
        return ConsoleLogger(run.steps)


class ConsoleLogger:
    """Prints a step's main metrics, and the time left as judged by the last few steps."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._recent_step_seconds: deque[float] = deque(maxlen=_STEPS_AVERAGED)

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        parts = [f"step {step}/{self._steps}"]
        for name, value in metrics.items():
            if (name.rpartition("/")[2] if name.startswith("eval/") else name) in _PRINTED_METRICS:
                parts.append(f"{name} {'n/a' if value is None else format(value, '.4g')}")
        if (seconds := metrics.get("time/step")) is not None:
            self._recent_step_seconds.append(seconds)
            left = (self._steps - step) * sum(self._recent_step_seconds) / len(self._recent_step_seconds)
            parts.append(f"{seconds:.1f} s, {tqdm.format_interval(left)} left")
        print(printable("  ".join(parts)), flush=True)

    def close(self, has_failed: bool) -> None:
        """There is nothing to finish, since every line is flushed as it is printed."""
