"""Starts the ranks of one machine through torch.multiprocessing, and sees them all out."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlhf.cluster.interruptions import SIGNALS, handling
from rlhf.cluster.seat import STORE, job_store
from rlhf.cluster.watch import STOP
from rlhf.errors import Reported, Stopped
from rlhf.messages import exit_status

log = logging.getLogger(__name__)

_SECONDS_TO_FOLLOW = 15.0  # that the other ranks get to end, once one has failed


def launch(processes: int, work: Callable[[], None]) -> None:
    """Not torchrun's agent, which listens on every interface, and kills a rank that takes over 30 s to save."""
    stops: list[int] = []
    with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
        store = Path(folder, "store")
        # The ranks inherit this, so that Ctrl-C leaves no tracebacks of their imports.
        with handling((signal.SIGINT,), signal.SIG_IGN):
            arguments = (processes, store, max(1, torch.get_num_threads() // processes), work)
            start: Any = torch.multiprocessing.start_processes
            ranks = start(_be_rank, arguments, processes, join=False).processes
        try:
            with handling(SIGNALS, lambda number, _: stops.append(number)):
                _wait(ranks, stops, dist.FileStore(str(store)))
            statuses = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
    for index, status in enumerate(statuses):
        if status is not None and status < 0 and -status not in stops:
            hint = " That is often the system running out of memory." if -status == signal.SIGKILL else ""
            log.error("Rank %d was killed by %s.%s", index, signal.Signals(-status).name, hint)
    if stops and 128 + stops[0] not in statuses:  # the ranks ended some other way, but a sweep must not go on
        raise Stopped(signal.Signals(stops[0]))
    if set(statuses) != {0}:
        raise Reported(max((status for status in statuses if status and status > 128), default=1))


def _wait(ranks: Sequence[Any], stops: Sequence[int], store: dist.Store) -> None:
    """Until all have ended, or have had time to follow one that failed, or Ctrl-C is pressed again."""
    deadline = None
    while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and signal.SIGINT not in stops[1:]:
        if stops:
            job_store(store, 0).compare_set(STOP, "", str(stops[0]))
        if any(rank.exitcode for rank in ranks):
            deadline = deadline or time.monotonic() + _SECONDS_TO_FOLLOW
            if time.monotonic() > deadline:
                return
        multiprocessing.connection.wait(alive, timeout=0.1)


def _be_rank(rank: int, processes: int, store: Path, threads: int, work: Callable[[], None]) -> None:
    threading.Thread(target=_end_with_launcher, args=(store.parent,), daemon=True).start()
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes, STORE: store}
    os.environ.update({name: str(value) for name, value in place.items()})
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    sys.exit(exit_status(work))


def _end_with_launcher(folder: Path) -> None:
    """A launcher that is killed must leave no rank to hold the GPUs and the run folder."""
    if (launcher := multiprocessing.parent_process()) is not None:
        launcher.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
