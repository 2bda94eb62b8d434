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
    """`note` is told of every sign of progress."""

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

    @contextmanager
    def phase(self, name: str, total: int) -> Iterator[ProgressCallback]:
        started, title = time.perf_counter(), f"{self._title}: {name}".removeprefix(": ")
        with ExitStack() as display:
            show: ProgressCallback = _Lines(title, total).advance
            if self._is_shown and sys.stderr.isatty():
                bar = tqdm(total=total, desc=title, bar_format=_BAR, leave=False, miniters=1)
                show = display.enter_context(bar).update

            def advance(amount: int) -> None:
                self._note(title)
                show(amount)

            self._note(title)
            yield advance
        self._seconds[name] += time.perf_counter() - started


class _Lines:
    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._started = self._shown = time.perf_counter()

    def advance(self, amount: int) -> None:
        self._done += amount
        now = time.perf_counter()
        if now - self._shown >= _SECONDS_BETWEEN_LINES and 0 < self._done < self._total:
            self._shown = now
            left = (now - self._started) * (self._total / self._done - 1)
            log.info("%s %d%%, %s left", self._title, 100 * self._done // self._total, tqdm.format_interval(left))
