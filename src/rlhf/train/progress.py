"""Shows how far a phase has come, as a bar on a terminal and as plain lines elsewhere, and times it."""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tqdm import tqdm

from rlhf.protocols import ProgressCallback
from rlhf.types import Metrics

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30.0
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"


class ProgressDisplay:
    """Shows and times the phases of a step. `note` hears of every sign of progress, so that a stall is noticed."""

    def __init__(self, note: Callable[[str], None], is_shown: bool) -> None:
        self._note = note
        self._is_shown = is_shown
        self._title = ""
        self._seconds: dict[str, float] = defaultdict(float)
        self._started = time.perf_counter()

    def begin(self, title: str) -> None:
        """Starts a step or an evaluation."""
        self._note(title)
        self._title = title
        self._seconds.clear()
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def phase_times(self) -> Metrics:
        return {f"time/{name}": seconds for name, seconds in self._seconds.items()}

    def reassign(self, seconds: float, source: str, target: str) -> None:
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    @contextmanager
    def phase(self, name: str, total: int) -> Iterator[ProgressCallback]:
        started, title = time.perf_counter(), f"{self._title}: {name}".removeprefix(": ")
        with ExitStack() as display:
            bar, lines, done = None, _ProgressLines(title), 0.0
            if self._is_shown and sys.stderr.isatty():
                bar = display.enter_context(tqdm(total=100, desc=title, bar_format=_BAR, leave=False, miniters=0))

            def advance(amount: float) -> None:
                nonlocal done
                self._note(title)
                done += amount
                fraction = min(1.0, done / total) if total else 0.0
                if bar is None:
                    lines.show(fraction)
                else:
                    bar.update(round(100 * fraction) - bar.n)

            self._note(title)
            yield advance
        self._seconds[name] += time.perf_counter() - started


class _ProgressLines:
    """Logs a line now and then, where there is no terminal to draw a bar on."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._started = self._shown = time.perf_counter()

    def show(self, fraction: float) -> None:
        now = time.perf_counter()
        if now - self._shown >= _SECONDS_BETWEEN_LINES and 0 < fraction < 1:
            self._shown = now
            left = (now - self._started) * (1 / fraction - 1)
            log.info("%s %d%%, %s left", self._title, 100 * fraction, tqdm.format_interval(left))
