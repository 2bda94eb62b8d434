"""Turns the signals of pre-emption and Ctrl-C into an exception, at a moment when the run can be saved."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rlhf.errors import AlreadyReportedError, Stopped

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
_WAKE = signal.SIGURG  # ignored by default, so one that comes late does no harm


@contextmanager
def handling_signals(numbers: Sequence[signal.Signals], handler: Any) -> Iterator[None]:
    """Handles these signals within the block. Python allows that only in the main thread, so others do nothing."""
    caught = numbers if threading.current_thread() is threading.main_thread() else ()
    with keeping(caught):
        for number in caught:
            signal.signal(number, handler)
        yield


@contextmanager
def keeping(numbers: Sequence[signal.Signals]) -> Iterator[None]:
    """Restores the handlers of these signals after the block, whatever a library installs within it."""
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


class Interruptions:
    """Decides when a request to stop, from a signal or another rank, is raised in the main thread.

    It is raised where interruptions are allowed and not `held`, and stays `pending` until then. A run of one process
    allows them everywhere. A run of several allows them only outside collectives, which would otherwise hang. A second
    Ctrl-C never waits.
    """

    def __init__(self, allowed: bool) -> None:
        self.held = False
        self.pending: Stopped | AlreadyReportedError | None = None
        self._allowed = allowed
        self._signalled = self._raised = False

    def request(self, cause: Stopped | AlreadyReportedError) -> None:
        """Asks the main thread to stop. Other threads call this."""
        if self.pending is None:
            self.pending = cause
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def raise_pending(self) -> None:
        """Raises the pending request, even if it was raised before and a reward function swallowed it."""
        if self.pending is not None and not self.held:
            self._raised = True
            raise self.pending

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Marks a block that a request to stop may interrupt at any point."""
        self._allowed = True
        try:
            self.raise_pending()
            yield
            self.raise_pending()
        finally:
            self._allowed = False

    def _handle(self, number: int, _: object) -> None:
        if number != _WAKE:
            self.pending = self.pending or Stopped(signal.Signals(number))
            if self._signalled and number == signal.SIGINT:
                raise self.pending
            self._signalled = True
        # Schedulers repeat their signals, which must not break off the save that the first one began.
        if self._allowed and not self._raised:
            self.raise_pending()

    def catching_signals(self) -> AbstractContextManager[None]:
        return handling_signals((*SIGNALS, _WAKE), self._handle)
