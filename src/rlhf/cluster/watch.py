"""A thread beside each rank that learns of trouble on any other, whatever the rank itself is stuck in."""

import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch
import torch.distributed as dist

from rlhf.cluster.interruptions import Interruptions
from rlhf.cluster.rank_info import RankInfo
from rlhf.cluster.stalls import Stalls
from rlhf.errors import AlreadyReportedError, Stopped, UserError, first_line
from rlhf.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

STOP = "stop"  # holds a signal's number
MEMORY_ADVICE = (
    "Lower train.micro_batch_tokens for the update, or generator.max_cache_tokens (with vLLM, "
    "generator.options.gpu_memory_utilization) for generation. Neither changes the result. dry_run=true shows what "
    "takes the memory."
)
LOADING = "loading the models"
_LOADING_ADVICE = (
    "The models themselves don't fit. Spread them with strategy=fsdp and more cluster.processes, or set "
    "strategy.offload=true, model.lora.rank or a smaller model.path. dry_run=true shows what takes the memory."
)
_CRASH = "crash"
_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_TO_MEET = 30.0


def explained(error: BaseException, activity: str = "") -> BaseException:
    """Turns an out-of-memory error into a message with advice, and returns any other error as it is."""
    if is_out_of_memory(error) and not isinstance(error, UserError):
        return UserError(f"{first_line(error)}\n{_LOADING_ADVICE if activity == LOADING else MEMORY_ADVICE}")
    return error


class Watch:
    """Polls the ranks' shared store for a signal, an error or a stall on any rank, and stops this rank if so.

    When one rank fails, the others often fail because of it. So only the first error to reach the store is shown.
    """

    def __init__(self, store: dist.Store, rank_info: RankInfo, interruptions: Interruptions, stalls: Stalls) -> None:
        self._store = store
        self._rank_info = rank_info
        self._interruptions = interruptions
        self._stalls = stalls
        self._error_key = "error"
        self._seen_at: dict[str, float] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Polls in a background thread within the block."""
        done = threading.Event()

        def keep_polling() -> None:
            try:
                while not done.wait(_SECONDS_BETWEEN_POLLS):
                    self._poll()
            except RuntimeError:
                self._abort("The launcher or the first node is gone.")

        thread = threading.Thread(target=keep_polling, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _poll(self) -> None:
        if isinstance(stop := self._interruptions.pending, Stopped):
            self.announce(stop)
        elif self._store.check([STOP]):
            self._interruptions.request(Stopped(signal.Signals(int(self._store.get(STOP)))))
        if report := self._stalls.poll():
            self._report_if_first(report)
        if (seen_at := self._look_for_error()) is not None:
            self._interruptions.request(AlreadyReportedError())
            if self._store.check([_CRASH]) or time.monotonic() - seen_at > _SECONDS_TO_MEET:
                _exit(1)

    def _look_for_error(self) -> float | None:
        """Returns when this rank first saw the current error, if there is one. Each other node logs it once."""
        key = self._error_key
        if key not in self._seen_at and self._store.check([key]):
            self._seen_at[key] = time.monotonic()
            _, node, message = json.loads(self._store.get(key))
            if node != self._rank_info.node and self._rank_info.local_rank == 0:
                log.error("%s", message)
        return self._seen_at.get(key)

    def _report_if_first(self, message: str) -> None:
        """Stores and logs an error's message, unless another rank's error came first."""
        record = json.dumps([self._rank_info.rank, self._rank_info.node, message])
        key = self._error_key
        if not self._store.check([key]) and self._store.compare_set(key, "", record) == record.encode():
            log.error("%s", message)

    def announce(self, cause: BaseException) -> int:
        """Asks all ranks to come to their next meeting, and returns the exit status that this cause calls for."""
        if isinstance(cause, Stopped):
            self._store.compare_set(STOP, "", str(cause.exit_status - 128))
        if isinstance(cause, Stopped | AlreadyReportedError):
            return cause.exit_status
        cause = explained(cause, self._stalls.activity)
        text = str(cause) if isinstance(cause, UserError | OSError) else "".join(traceback.format_exception(cause))
        self._report_if_first(f"Rank {self._rank_info.rank}: {text.rstrip()}")
        return 1

    def met(self) -> None:
        """Notes that all ranks know of the failure. They may now take their time to save, and a new error is shown."""
        self._look_for_error()
        self._error_key += "+"

    def crash(self, cause: BaseException) -> NoReturn:
        """Ends all ranks at once, after a failure inside a collective that leaves them unable to meet or save."""
        time.sleep(1)  # if this is only a dead rank's broken connection, its neighbour has the better account
        cause = UserError(str(cause)) if isinstance(cause, Stopped) else cause
        with suppress(RuntimeError):
            self.announce(cause)
        self._abort(f"Rank {self._rank_info.rank}: {first_line(cause)}")

    def _abort(self, message: str) -> NoReturn:
        try:
            self._report_if_first(message)
            self._look_for_error()
            self._store.set(_CRASH, "")
        except RuntimeError:
            if self._rank_info.local_rank == 0:
                log.error("%s", message)
        _exit(1)

    @contextmanager
    def holding_lifeline(self, group: dist.ProcessGroup) -> Iterator[None]:
        """Notices a killed rank at once: each rank waits for a message from the one before, whose death breaks that."""
        before, after = ((self._rank_info.rank + offset) % self._rank_info.size for offset in (-1, 1))

        def listen() -> None:
            try:
                dist.recv(torch.zeros(1), before, group)
            except RuntimeError:
                where = ""
                with suppress(RuntimeError):
                    where = f" in {self._stalls.status(before)[0]}"
                self._abort(f"Rank {before} died{where}. Run the same command to go on from the last checkpoint.")

        thread = threading.Thread(target=listen, daemon=True)
        thread.start()
        try:
            yield
        finally:
            dist.send(torch.zeros(1), after, group)
            thread.join()


def _exit(status: int) -> NoReturn:
    """Exits without clean-up. `sys.exit` would close the process groups, which hangs in the middle of a collective."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
