"""Turns the signals of pre-emption and Ctrl-C into an exception, at a moment when the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rlhf.errors import Stopped

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


class Interruptions:
    """A signal raises at once, or at `release` if it comes after `hold`. A second Ctrl-C never waits."""

    def __init__(self) -> None:
        self.held = False
        self._received: signal.Signals | None = None

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        self.held = False
        # Also after a reward function has swallowed the first exception.
        if self._received is not None:
            raise Stopped(self._received)

    def _handle(self, number: int, _: object) -> None:
        is_first, self._received = self._received is None, self._received or signal.Signals(number)
        # Schedulers repeat their signals, which must not break off the save that the first one began.
        if (is_first and not self.held) or (not is_first and number == signal.SIGINT):
            raise Stopped(self._received)


@contextmanager
def catching_signals() -> Iterator[Interruptions]:
    interruptions = Interruptions()
    can_catch = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, interruptions._handle) for number in _SIGNALS if can_catch}
    try:
        yield interruptions
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
