"""Runs each logger in a thread of its own, so that one that raises or hangs can't stop training."""

import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from rlhf.errors import first_line
from rlhf.loggers.base import LoggedRun, LoggerSettings
from rlhf.types import Metrics

log = logging.getLogger(__name__)

_SECONDS_TO_WAIT = 1.0
_MAX_SECONDS_BEHIND = 300.0
_SECONDS_AFTER_FAILURE = 10.0  # a scheduler that has signalled won't wait long


class Loggers:
    """All the loggers of a run. Leaving the `with` block closes them, and tells them whether the run failed."""

    def __init__(self, loggers: Mapping[str, LoggerSettings], run: LoggedRun) -> None:
        self._threads = [_LoggerThread(name, settings, run) for name, settings in loggers.items()]

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        for thread in self._threads:
            thread.send(_Entry(step, dict(metrics), samples))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for thread in self._threads:
            thread.close(has_failed=kind is not None)


@dataclass(frozen=True)
class _Entry:
    """One call of `log` that waits in a logger's queue."""

    step: int
    metrics: Metrics
    samples: Sequence[Mapping[str, Any]]
    sent_at: float = field(default_factory=time.monotonic)
    done: threading.Event = field(default_factory=threading.Event)


class _LoggerThread:
    """Builds, calls and closes one logger in a daemon thread, and warns of its first failure."""

    def __init__(self, name: str, settings: LoggerSettings, run: LoggedRun) -> None:
        self._name, self._settings = name, settings
        self._queue: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self._pending: deque[_Entry] = deque()
        self._run_has_failed = self._has_warned = False
        self._thread = threading.Thread(target=self._serve, args=(run,), daemon=True)
        self._thread.start()

    def send(self, entry: _Entry) -> None:
        """Queues an entry, or drops it if the logger is far behind.

        It waits briefly for a logger that has kept up, so that the console's lines stay in order with the log's.
        """
        while self._pending and self._pending[0].done.is_set():
            self._pending.popleft()
        if self._pending and entry.sent_at - self._pending[0].sent_at > _MAX_SECONDS_BEHIND:
            self._warn(f"it is over {_MAX_SECONDS_BEHIND:g} s behind, and misses steps until it catches up")
        elif self._thread.is_alive():
            self._pending.append(entry)
            self._queue.put(entry)
            entry.done.wait(_SECONDS_TO_WAIT if len(self._pending) == 1 else 0)

    def close(self, has_failed: bool) -> None:
        """Lets the logger finish its queue and close, and abandons it if that takes too long."""
        seconds = min(self._settings.seconds_to_close, _SECONDS_AFTER_FAILURE if has_failed else math.inf)
        self._run_has_failed = has_failed
        self._queue.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._warn(f"it didn't finish within {seconds:g} s")

    def _serve(self, run: LoggedRun) -> None:
        with self._warning_on_error():
            logger = self._settings.build(run)
            for entry in iter(self._queue.get, None):
                with self._warning_on_error():
                    logger.log(entry.step, entry.metrics, entry.samples)
                entry.done.set()
            logger.close(self._run_has_failed)

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._warn(first_line(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("logger.%s failed: %s. metrics.jsonl has every step.", self._name, cause.rstrip("."))
