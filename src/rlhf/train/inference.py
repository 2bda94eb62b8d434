"""Works through the data of a job that trains nothing, and writes outputs.jsonl as it goes."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf import durable
from rlhf.cluster.watch import LOADING
from rlhf.errors import UserError
from rlhf.loggers.threads import Loggers
from rlhf.protocols import Inference, Ranks
from rlhf.storage import manifests
from rlhf.storage.manifests import RunningChecksum
from rlhf.storage.run_folder import RunFolder, append_lines
from rlhf.train.progress import ProgressDisplay
from rlhf.types import Metrics, StepInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mark:
    """How much is written for good."""

    step: int = 0
    rows: int = 0
    bytes: int = 0


class Outputs:
    def __init__(self, folder: RunFolder, identity: Mapping[str, Any]) -> None:
        self._folder = folder
        self._identity = identity
        self._checksum = RunningChecksum(folder.outputs)

    def written(self, allow_changes: bool) -> Mark:
        """Refuses a folder that the run can't go on in."""
        folder, mark = self._folder, Mark()
        if folder.model.exists() or folder.checkpoints.exists():
            raise UserError(f"output_dir: {folder.path} holds a training run. Give a new folder.")
        if folder.progress.exists():
            mark, identity = manifests.read(folder.progress, Mark, "Give a new output_dir.")
            if mark.rows:
                manifests.expect_same_run(identity, self._identity, folder.outputs, allow_changes)
        elif folder.outputs.exists():
            raise UserError(f"output_dir: {folder.outputs} is no run's, and would be overwritten. Give another folder.")
        if (folder.outputs.stat().st_size if folder.outputs.exists() else 0) < mark.bytes:
            raise UserError(
                f"{folder.outputs} has lost lines that were written. Put it back, or give a new output_dir."
            )
        if mark.bytes and (saved := manifests.checksums_in(folder.progress)):
            with durable.reading(folder.outputs):
                found = self._checksum.up_to(mark.bytes)
            if found != saved[folder.outputs.name]:
                raise UserError(
                    f"{folder.outputs} was damaged or edited after it was written. "
                    "Put it back, or give a new output_dir."
                )
        return mark

    def open(self, config: str, allow_changes: bool) -> Mark:
        """Drops whatever a crash left after the last whole batch."""
        folder, mark = self._folder, self.written(allow_changes)
        folder.open(config, mark.step or None)
        self._write(mark)
        with durable.writing(folder.outputs):
            folder.outputs.touch()
            os.truncate(folder.outputs, mark.bytes)
        return mark

    def add(self, lines: Sequence[Mapping[str, Any]], metrics: Metrics, step: int, rows: int) -> Mark:
        self._folder.log(step, metrics)
        append_lines(self._folder.outputs, lines)
        with durable.writing(self._folder.outputs):
            durable.sync(self._folder.outputs)
        self._folder.sync()
        self._write(mark := Mark(step, rows, self._folder.outputs.stat().st_size))
        return mark

    def _write(self, mark: Mark) -> None:
        files = {self._folder.outputs.name: self._checksum.up_to(mark.bytes)} if mark.bytes else {}
        with durable.writing(self._folder.progress):
            durable.write_text(self._folder.progress, manifests.text_of(mark, self._identity, files))


def steps_in_all(mark: Mark, rows: int, batch_size: int, most: int | None) -> int:
    steps = mark.step + math.ceil(max(0, rows - mark.rows) / batch_size)
    return min(steps, most or steps)


@dataclass
class InferenceLoop:
    work: Inference
    outputs: Outputs
    mark: Mark
    steps: int
    batch_size: int
    loggers: Loggers
    progress: ProgressDisplay
    ranks: Ranks

    def run(self) -> None:
        if self.mark.step < self.steps:
            if self.mark.rows:
                log.info("Resuming after row %d.", self.mark.rows)
            self.progress.begin(LOADING)
            self.work.load()
        while self.mark.step < self.steps:
            self._step()

    def _step(self) -> None:
        step, rows = self.mark.step + 1, range(len(self.work))[self.mark.rows :][: self.batch_size]
        self.progress.begin(f"step {step}/{self.steps}")
        lines, metrics = self.work.lines(rows, StepInfo(step - 1, self.steps))
        metrics = {"rows": len(rows), **metrics, **self.progress.phase_times(), "time/step": self.progress.elapsed()}

        def write() -> Mark:
            mark = self.outputs.add(lines, metrics, step, rows.stop)
            self.loggers.log(step, metrics, lines)
            return mark

        self.mark = self.ranks.first(write)
        self.ranks.barrier()
