"""Converts a source's rows to records in a pool of processes, a chunk at a time and in order."""

import gc
import hashlib
import itertools
import json
import multiprocessing
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rlhf.data.records import record_batch
from rlhf.data.row_report import RowNotes, RowReport, UnusableRow
from rlhf.data.shapes.base import RowConverter
from rlhf.data.shapes.offline import OverlongRowError
from rlhf.data.sources import Row
from rlhf.errors import UserError

_CHUNK_ROWS = 256
_MIN_ROWS_PER_PROCESS = 1000
_MAX_PROCESSES = 16
_AS_JSON = json.JSONEncoder(sort_keys=True, default=repr).encode


@dataclass(frozen=True)
class Chunk:
    """What some consecutive rows became: their records as an Arrow batch, and a report on those that were dropped."""

    batch: pa.RecordBatch
    rows: int
    kept: int
    content: bytes  # the kept rows as JSON, for the data's fingerprint
    report: RowReport
    files: list[str]  # those that its rows name


@dataclass(frozen=True)
class ChunkPreprocessor:
    """Converts a list of rows to a `Chunk`. Bad and unusable rows are counted in its report, and left out."""

    convert: RowConverter[Any]
    columns: list[str]

    def __call__(self, rows: list[Row]) -> Chunk:
        entries: list[tuple[object, int, int]] = []
        kept, report, files = [], RowReport(), list[str]()
        for row in rows:
            notes = RowNotes(files=files)
            try:
                if row.fault:
                    raise UserError(row.fault)
                records, holdout_key = self.convert(row, notes)
            except UserError as error:
                report.add_bad(row.origin, str(error))
            except UnusableRow as unusable:
                report.add("unusable", unusable.reason, unusable.advice, row.origin)
            except OverlongRowError as error:
                raise UserError(f"{row.origin}: {error}") from None
            else:
                key_hash = _stable_hash(holdout_key)
                entries += [(record, length, key_hash) for record, length in records]
                kept.append(_AS_JSON({name: row.values.get(name) for name in self.columns}))
                kept[-1] += "".join(notes.image_digests)
                for warning in row.warnings:
                    notes.warn(*warning)
                for note in notes.entries:
                    report.add(*note, row.origin)
        return Chunk(record_batch(entries), len(rows), len(kept), "".join(kept).encode(), report, files)


def _stable_hash(value: object) -> int:
    """Returns a 64-bit hash that is the same in every process and run, which Python's `hash` is not."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), signed=True)


def preprocess(
    rows: Iterable[Row], count: int, preprocessor: ChunkPreprocessor, processes: int | None
) -> Generator[Chunk]:
    """Yields the converted chunks of `count` rows in order, reading only a few chunks ahead.

    Without `processes`, a process is used for each core, and fewer for a small source. torch's DataLoader would do the
    same, but when their parent is killed its workers can hang for ever, holding the cache's lock.
    """
    remaining = iter(rows)
    chunks = iter(lambda: list(itertools.islice(remaining, _CHUNK_ROWS)), [])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = processes or min(cores, _MAX_PROCESSES, count // _MIN_ROWS_PER_PROCESS)
    if processes <= 1:
        yield from map(preprocessor, chunks)
        return
    # Forked, so that they need no imports and share the tokenizer's memory.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _init_worker, (preprocessor,))
    pending: deque[Future[Chunk]] = deque()
    gc.freeze()  # a collection writes to every object, and so would copy all the pages that the processes share
    try:
        for chunk in chunks:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
                pending.append(pool.submit(_preprocess_in_worker, chunk))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool as error:
        raise UserError("A process that tokenised the data died, perhaps for memory. Lower data.processes.") from error
    finally:
        gc.unfreeze()
        pool.shutdown(cancel_futures=True)


_worker_preprocessor: Callable[[list[Row]], Chunk]


def _init_worker(preprocessor: ChunkPreprocessor) -> None:
    """Sets up a forked worker: it keeps the preprocessor, leaves the run's signals to the run, and dies with it."""
    global _worker_preprocessor
    _worker_preprocessor = preprocessor
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for meant_for_the_run in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(meant_for_the_run, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _preprocess_in_worker(rows: list[Row]) -> Chunk:
    return _worker_preprocessor(rows)
