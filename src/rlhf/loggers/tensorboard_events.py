"""Writes metrics as TensorBoard's events."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlhf.loggers.base import LoggedRun
from rlhf.types import Metrics

_FILE = "events.out.tfevents.{}.rlhf"


class EventLogger:
    def __init__(self, run: LoggedRun, every: int) -> None:
        self._run, self._every = run, every
        (folder := run.folder / "tensorboard").mkdir(exist_ok=True)
        if run.resumed_step is None:
            for path in folder.glob(_FILE.format("*")):
                path.unlink()
        self._writer = RecordWriter((folder / _FILE.format(f"{time.time():.6f}")).open("wb"))
        self._write(file_version="brain.Event:2")
        # This has TensorBoard forget what earlier files hold from this step on.
        first = 0 if run.resumed_step is None else run.resumed_step + 1
        self._write(step=first, session_log=SessionLog(status=SessionLog.START))

    def log(self, step: int, metrics: Metrics, samples: Sequence[Mapping[str, Any]]) -> None:
        if numbers := self._run.due_numbers(step, self._every, metrics):
            values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
            self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def close(self, has_failed: bool) -> None:
        self._writer.close()
