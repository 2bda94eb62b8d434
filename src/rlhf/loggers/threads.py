"""Keeps a logger's errors and hangs from the run: each is built, called and closed in a thread of its own."""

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
_MOST_SECONDS_BEHIND = 300.0
_SECONDS_AFTER_FAILURE = 10.0  # a scheduler that has signalled won't wait long


class Loggers:
    def __init__(self, entries: Mapping[str, LoggerSettings], run: LoggedRun) -> None:
        self._relays = [_Relay(name, settings, run) for name, settings in entries.items()]

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        for relay in self._relays:
            relay.send(_Line(step, dict(metrics), samples))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for relay in self._relays:
            relay.close(has_failed=kind is not None)


@dataclass(frozen=True)
class _Line:
    step: int
    metrics: Metrics
    samples: Sequence[Mapping[str, Any]]
    sent_at: float = field(default_factory=time.monotonic)
    taken: threading.Event = field(default_factory=threading.Event)


class _Relay:
    def __init__(self, name: str, settings: LoggerSettings, run: LoggedRun) -> None:
        self._name, self._settings = name, settings
        self._queue: queue.SimpleQueue[_Line | None] = queue.SimpleQueue()
        self._untaken: deque[_Line] = deque()
        self._run_has_failed = self._has_warned = False
        self._thread = threading.Thread(target=self._serve, args=(run,), daemon=True)
        self._thread.start()

    def send(self, line: _Line) -> None:
        """Waits only for a logger that has kept up, so that the console's lines stay in order with the log's."""
        while self._untaken and self._untaken[0].taken.is_set():
            self._untaken.popleft()
        if self._untaken and line.sent_at - self._untaken[0].sent_at > _MOST_SECONDS_BEHIND:
            self._warn(f"it is over {_MOST_SECONDS_BEHIND:g} s behind, and misses steps until it catches up")
        elif self._thread.is_alive():
            self._untaken.append(line)
            self._queue.put(line)
            line.taken.wait(_SECONDS_TO_WAIT if len(self._untaken) == 1 else 0)

    def close(self, has_failed: bool) -> None:
        seconds = min(self._settings.seconds_to_close, _SECONDS_AFTER_FAILURE if has_failed else math.inf)
        self._run_has_failed = has_failed
        self._queue.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._warn(f"it didn't finish within {seconds:g} s")

    def _serve(self, run: LoggedRun) -> None:
        with self._guarded():
            logger = self._settings.build(run)
            for line in iter(self._queue.get, None):
                with self._guarded():
                    logger.log(line.step, line.metrics, line.samples)
                line.taken.set()
            logger.close(self._run_has_failed)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._warn(first_line(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("logger.%s failed: %s. metrics.jsonl has every step.", self._name, cause.rstrip("."))
