"""Interrupts code that blocks the main thread for too long.

Users' code stays on the main thread because reward functions often set SIGALRM themselves, as Math-Verify does. Setting
a handler raises on any other thread, and many functions would turn that exception into a score of 0. The watchdog uses
SIGVTALRM, so that SIGALRM stays free for them.
"""

import asyncio
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rlhf.types import T

MAX_TIMEOUT_SECONDS = 1e8  # the system's timers overflow not far above

_SIGNAL = signal.SIGVTALRM
_REPEAT_SECONDS = 0.25  # a bare `except:` may swallow the exception


class WatchdogTimeout(BaseException):
    """Raised inside code that has run out of time. It is a BaseException, so `except Exception` doesn't catch it."""


class Watchdog:
    """Raises `WatchdogTimeout` in the main thread when `seconds` pass without a restart. None is no limit.

    `interruptions` counts how often it has raised, which tells the caller of code that swallowed the exception.
    `interrupted` is the task that it last raised in, if any.
    """

    def __init__(self, seconds: float | None) -> None:
        self.interruptions = 0
        self.interrupted: asyncio.Task[object] | None = None
        self._seconds = seconds
        self._is_armed = False
        self._deadline = 0.0

    def restart(self, pause_seconds: float = 0) -> None:
        """Allows the whole time again, counted from the end of a pause. The deadline never moves closer."""
        self._deadline = max(self._deadline, time.monotonic() + pause_seconds + (self._seconds or 0))

    def watch(self, work: Callable[[], T]) -> T:
        """Calls `work` under the time limit. Signals reach only the main thread, so on any other there is no limit."""
        if self._seconds is None or threading.current_thread() is not threading.main_thread():
            return work()
        self.restart()
        signal.signal(_SIGNAL, self._on_signal)  # never restored, since by default a late signal would end the process
        # The thread interrupts code that sleeps or waits. The timer counts CPU time, and interrupts code that holds
        # the GIL, which would keep that thread from running.
        done = threading.Event()
        threading.Thread(target=self._signal_when_due, args=(done,), daemon=True).start()
        signal.setitimer(signal.ITIMER_VIRTUAL, self._seconds, _REPEAT_SECONDS)
        try:
            self._is_armed = True
            return work()
        finally:
            self._is_armed = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            done.set()

    def _signal_when_due(self, done: threading.Event) -> None:
        while not done.wait(max(self._deadline - time.monotonic(), 0.01)):
            if time.monotonic() >= self._deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _on_signal(self, *_: object) -> None:
        if self._is_armed and time.monotonic() >= self._deadline:
            self._deadline = time.monotonic() + _REPEAT_SECONDS
            self.interruptions += 1
            with suppress(RuntimeError):  # no event loop is running
                self.interrupted = asyncio.current_task()
            raise WatchdogTimeout
