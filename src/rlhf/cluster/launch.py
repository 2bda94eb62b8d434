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
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlhf.cluster.interruptions import SIGNALS, handling
from rlhf.cluster.rank_info import STORE, job_store
from rlhf.cluster.watch import MEMORY_ADVICE, STOP
from rlhf.errors import AlreadyReportedError, Killed, Stopped
from rlhf.process_log import exit_status

log = logging.getLogger(__name__)

_SECONDS_TO_FOLLOW = 15.0  # that the other ranks get to end, once one has failed


@dataclass(frozen=True)
class Node:
    """This machine among a run's, and where the first one listens."""

    index: int = 0
    count: int = 1
    address: str = ""
    port: int = 0


def start_ranks(processes: int, work: Callable[[], None], node: Node | None = None) -> None:
    """Not torchrun's agent, which listens on every interface, and kills a rank that takes over 30 s to save."""
    stops, node = list[int](), node or Node()
    share_a_file = node.count == 1 and processes > 1
    with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
        store = Path(folder, "store")
        # The ranks inherit this, so that Ctrl-C leaves no tracebacks of their imports.
        with handling((signal.SIGINT,), signal.SIG_IGN):
            arguments = (processes, store, max(1, torch.get_num_threads() // processes), work, node)
            start: Any = torch.multiprocessing.start_processes
            ranks = start(_be_rank, arguments, processes, join=False).processes
        try:
            with handling(SIGNALS, lambda number, _: stops.append(number)):
                _wait(ranks, stops, partial(_pass_on, ranks, dist.FileStore(str(store)) if share_a_file else None))
            statuses = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
    killed = {index: -status for index, status in enumerate(statuses) if status and status < 0 and -status not in stops}
    for index, number in killed.items():
        hint = f" That is often the system running out of memory.\n{MEMORY_ADVICE}" if number == signal.SIGKILL else ""
        log.error("Rank %d was killed by %s.%s", node.index * processes + index, signal.Signals(number).name, hint)
    if stops and 128 + stops[0] not in statuses:  # the ranks ended some other way, but a sweep must not go on
        raise Stopped(signal.Signals(stops[0]))
    if set(statuses) != {0}:
        raise (Killed if killed else AlreadyReportedError)(
            max((status for status in statuses if status and status > 128), default=1)
        )


def _pass_on(ranks: Sequence[Any], store: dist.Store | None, number: int) -> None:
    """Through the store if there is one, where ranks that are still starting find it later."""
    if store is not None:
        job_store(store, 0).compare_set(STOP, "", str(number))
    elif ranks[0].is_alive():
        os.kill(ranks[0].pid, signal.SIGTERM)


def _wait(ranks: Sequence[Any], stops: Sequence[int], pass_on: Callable[[int], None]) -> None:
    """Until all have ended, or have had time to follow one that failed, or Ctrl-C is pressed again."""
    deadline, is_passed_on = None, False
    while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and signal.SIGINT not in stops[1:]:
        if stops and not is_passed_on:
            is_passed_on = True
            pass_on(stops[0])
        if any(rank.exitcode for rank in ranks):
            deadline = deadline or time.monotonic() + _SECONDS_TO_FOLLOW
            if time.monotonic() > deadline:
                return
        multiprocessing.connection.wait(alive, timeout=0.1)


def _be_rank(rank: int, processes: int, store: Path, threads: int, work: Callable[[], None], node: Node) -> None:
    threading.Thread(target=_end_with_launcher, args=(store.parent,), daemon=True).start()
    place: dict[str, object] = {"RANK": node.index * processes + rank, "WORLD_SIZE": node.count * processes}
    place |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": processes}
    place |= {STORE: store} if node.count == 1 else {"MASTER_ADDR": node.address, "MASTER_PORT": node.port}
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
