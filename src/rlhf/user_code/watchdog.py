"""Interrupts code that blocks the main thread for too long.

The code stays on that thread because reward functions often set SIGALRM themselves, as Math-Verify does. That raises
on any other, and many of them would turn the exception into a 0. For the same reason this alarm uses another signal.
"""

import signal
import threading
import time
from collections.abc import Callable

from rlhf.types import T

_SIGNAL = signal.SIGVTALRM
_REPEAT_SECONDS = 0.25  # a bare `except:` may swallow the exception


class WatchdogTimeout(BaseException):
    """It passes through the `except Exception` of the code that it interrupts."""


class Watchdog:
    def __init__(self, seconds: float | None) -> None:
        self.rings = 0
        self._seconds = seconds
        self._is_set = False
        self._due = 0.0

    def postpone(self, pause_seconds: float = 0) -> None:
        """Gives the whole time anew, after a pause."""
        self._due = max(self._due, time.monotonic() + pause_seconds + (self._seconds or 0))

    def watch(self, work: Callable[[], T]) -> T:
        """Off the main thread there is no limit."""
        if self._seconds is None or threading.current_thread() is not threading.main_thread():
            return work()
        self.postpone()
        signal.signal(_SIGNAL, self._ring)  # never restored, since by default a late one would end the process
        # The thread wakes code that waits. The timer counts CPU time, and reaches code that keeps the GIL from it.
        done = threading.Event()
        threading.Thread(target=self._wake, args=(done,), daemon=True).start()
        signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, _REPEAT_SECONDS)
        try:
            self._is_set = True
            return work()
        finally:
            self._is_set = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            done.set()

    def _wake(self, done: threading.Event) -> None:
        while not done.wait(max(self._due - time.monotonic(), 0.01)):
            if time.monotonic() >= self._due:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _ring(self, *_: object) -> None:
        if self._is_set and time.monotonic() >= self._due:
            self._due = time.monotonic() + _REPEAT_SECONDS
            self.rings += 1
            raise WatchdogTimeout
