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
from rlhf.shares import gather_on_first
from rlhf.storage import manifests
from rlhf.storage.manifests import RunningChecksum
from rlhf.storage.run_folder import RunFolder, append_lines
from rlhf.train.progress import ProgressDisplay
from rlhf.types import Metrics, StepInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    """How much of the job is safely on disk: its steps, its rows of input, and the bytes of outputs.jsonl."""

    step: int = 0
    rows: int = 0
    bytes: int = 0


class Outputs:
    """Writes outputs.jsonl a batch at a time, with a record of the progress from which a job can resume."""

    def __init__(self, folder: RunFolder, identity: Mapping[str, Any]) -> None:
        self.folder = folder
        self._identity = identity
        self._checksum = RunningChecksum(folder.outputs)

    def read_progress(self, allow_changes: bool) -> Written:
        """Returns how much is written already, and refuses a folder that the job can't go on in."""
        folder, written = self.folder, Written()
        if folder.model.exists() or folder.checkpoints.exists():
            raise UserError(f"output_dir: {folder.path} holds a training run. Give a new folder.")
        if folder.progress.exists():
            written, identity = manifests.read(folder.progress, Written, "Give a new output_dir.")
            if written.rows:
                manifests.expect_same_run(identity, self._identity, folder.outputs, allow_changes)
        elif folder.outputs.exists():
            raise UserError(f"output_dir: {folder.outputs} is no run's, and would be overwritten. Give another folder.")
        if (folder.outputs.stat().st_size if folder.outputs.exists() else 0) < written.bytes:
            raise UserError(
                f"{folder.outputs} has lost lines that were written. Put it back, or give a new output_dir."
            )
        if written.bytes and (saved := manifests.checksums_in(folder.progress)):
            with durable.reading(folder.outputs):
                found = self._checksum.up_to(written.bytes)
            if found != saved[folder.outputs.name]:
                raise UserError(
                    f"{folder.outputs} was damaged or edited after it was written. "
                    "Put it back, or give a new output_dir."
                )
        return written

    def open(self, config: str, allow_changes: bool) -> Written:
        """Opens the folder for writing, and drops whatever a crash left after the last whole batch."""
        folder, written = self.folder, self.read_progress(allow_changes)
        folder.open(config, written.step or None)
        self._write(written)
        with durable.writing(folder.outputs):
            folder.outputs.touch()
            os.truncate(folder.outputs, written.bytes)
        return written

    def add(self, lines: Sequence[Mapping[str, Any]], metrics: Metrics, step: int, rows: int) -> Written:
        self.folder.log(step, metrics)
        append_lines(self.folder.outputs, lines)
        with durable.writing(self.folder.outputs):
            durable.sync(self.folder.outputs)
        self.folder.sync()
        self._write(written := Written(step, rows, self.folder.outputs.stat().st_size))
        return written

    def _write(self, written: Written) -> None:
        files = {self.folder.outputs.name: self._checksum.up_to(written.bytes)} if written.bytes else {}
        with durable.writing(self.folder.progress):
            durable.write_text(self.folder.progress, manifests.text_of(written, self._identity, files))


def steps_in_all(written: Written, rows: int, batch_size: int, most: int | None) -> int:
    steps = written.step + math.ceil(max(0, rows - written.rows) / batch_size)
    return min(steps, most or steps)


@dataclass
class InferenceLoop:
    """Runs on every rank, and takes the data a batch at a time. The first rank writes the lines."""

    work: Inference
    outputs: Outputs
    written: Written
    steps: int
    batch_size: int
    loggers: Loggers
    progress: ProgressDisplay
    ranks: Ranks

    def run(self) -> None:
        if self.written.step < self.steps:
            if self.written.rows:
                log.info("Resuming after row %d.", self.written.rows)
            self.progress.begin(LOADING)
            self.work.load()
        while self.written.step < self.steps:
            self._step()

    def _step(self) -> None:
        step, rows = self.written.step + 1, range(len(self.work))[self.written.rows :][: self.batch_size]
        self.progress.begin(f"step {step}/{self.steps}")
        own_lines, metrics = self.work.lines(rows, StepInfo(step - 1, self.steps))
        lines = gather_on_first(self.ranks, own_lines)
        metrics = {"rows": len(rows), **metrics, **self.progress.phase_times(), "time/step": self.progress.elapsed()}

        def write() -> Written:
            stored = self.outputs.folder.with_image_files(lines)
            written = self.outputs.add(stored, metrics, step, rows.stop)
            self.loggers.log(step, metrics, stored)
            return written

        self.written = self.ranks.first(write)
        self.ranks.barrier()
