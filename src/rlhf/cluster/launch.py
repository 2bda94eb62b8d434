"""Starts the ranks of one machine through torch.multiprocessing, and waits until all have ended."""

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

from rlhf.cluster.interruptions import SIGNALS, handling_signals
from rlhf.cluster.rank_info import STORE, job_store
from rlhf.cluster.watch import MEMORY_ADVICE, STOP
from rlhf.errors import AlreadyReportedError, Killed, Stopped
from rlhf.process_log import exit_status

log = logging.getLogger(__name__)

_GRACE_SECONDS = 15.0  # that the other ranks get to end, once one has failed


@dataclass(frozen=True)
class Node:
    """This machine's index among a run's nodes, and the address at which the first node listens."""

    index: int = 0
    count: int = 1
    address: str = ""
    port: int = 0


def start_ranks(processes: int, work: Callable[[], None], node: Node | None = None) -> None:
    """Runs `work` in this many new processes, forwards signals to them, and raises unless all succeed.

    torchrun's agent would do the same, but it listens on every interface, and kills a rank that takes over 30 s to
    save.
    """
    signals, node = list[int](), node or Node()
    share_a_file = node.count == 1 and processes > 1
    with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
        store = Path(folder, "store")
        # The ranks inherit this, so that Ctrl-C leaves no tracebacks of their imports.
        with handling_signals((signal.SIGINT,), signal.SIG_IGN):
            arguments = (processes, store, max(1, torch.get_num_threads() // processes), work, node)
            start: Any = torch.multiprocessing.start_processes
            ranks = start(_rank_main, arguments, processes, join=False).processes
        try:
            with handling_signals(SIGNALS, lambda number, _: signals.append(number)):
                _wait(
                    ranks,
                    signals,
                    partial(_forward_signal, ranks, dist.FileStore(str(store)) if share_a_file else None),
                )
            statuses = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
    killed = {
        index: -status for index, status in enumerate(statuses) if status and status < 0 and -status not in signals
    }
    for index, number in killed.items():
        hint = f" That is often the system running out of memory.\n{MEMORY_ADVICE}" if number == signal.SIGKILL else ""
        log.error("Rank %d was killed by %s.%s", node.index * processes + index, signal.Signals(number).name, hint)
    # The ranks may have ended some other way, but a sweep must still not go on after a signal.
    if signals and 128 + signals[0] not in statuses:
        raise Stopped(signal.Signals(signals[0]))
    if set(statuses) != {0}:
        raise (Killed if killed else AlreadyReportedError)(
            max((status for status in statuses if status and status > 128), default=1)
        )


def _forward_signal(ranks: Sequence[Any], store: dist.Store | None, number: int) -> None:
    """Tells the ranks to stop, through the store if there is one, where ranks that are still starting will find it."""
    if store is not None:
        job_store(store, 0).compare_set(STOP, "", str(number))
    elif ranks[0].is_alive():
        os.kill(ranks[0].pid, signal.SIGTERM)


def _wait(ranks: Sequence[Any], signals: Sequence[int], forward: Callable[[int], None]) -> None:
    """Waits until all ranks have ended, the grace period after a failure is over, or Ctrl-C is pressed again."""
    deadline, is_forwarded = None, False
    while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and signal.SIGINT not in signals[1:]:
        if signals and not is_forwarded:
            is_forwarded = True
            forward(signals[0])
        if any(rank.exitcode for rank in ranks):
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
            if time.monotonic() > deadline:
                return
        multiprocessing.connection.wait(alive, timeout=0.1)


def _rank_main(rank: int, processes: int, store: Path, threads: int, work: Callable[[], None], node: Node) -> None:
    """Runs in each new process: sets the variables that torchrun would set, and does the work."""
    threading.Thread(target=_exit_with_launcher, args=(store.parent,), daemon=True).start()
    variables: dict[str, object] = {"RANK": node.index * processes + rank, "WORLD_SIZE": node.count * processes}
    variables |= {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": processes}
    variables |= {STORE: store} if node.count == 1 else {"MASTER_ADDR": node.address, "MASTER_PORT": node.port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    sys.exit(exit_status(work))


def _exit_with_launcher(folder: Path) -> None:
    """Ends this rank if its launcher is killed, so that it doesn't keep the GPUs and the run folder."""
    if (launcher := multiprocessing.parent_process()) is not None:
        launcher.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
