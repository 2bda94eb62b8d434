"""Lets the ranks of a run exchange Python values, and fail or stop together. `Ranks` in protocols.py is the interface.

Every exchange begins with a barrier at which the ranks compare how their own work went. So if one has failed or was
told to stop, all raise at the same line, and can still save a checkpoint together.
"""

import itertools
import logging
import pickle
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rlhf.cluster.interruptions import Interruptions
from rlhf.cluster.rank_info import RankInfo, connect, job_store
from rlhf.cluster.stalls import Stalls
from rlhf.cluster.watch import Watch, explained
from rlhf.errors import AlreadyReportedError, Stopped
from rlhf.protocols import Ranks
from rlhf.types import T

_job_numbers = itertools.count()
_NO_FAILURE = 256  # above every exit status, so that the least status of all ranks is a failure's if there is one


class BaseRanks(Ranks):
    """Adds to `Ranks` what the training loop needs in order to stop and save, for one process or several."""

    def __init__(
        self, rank_info: RankInfo, store: dist.Store, stall_minutes: float, timeout_minutes: float | None = None
    ) -> None:
        self.index, self.size, self.device = rank_info.rank, rank_info.size, rank_info.device()
        self._rank_info = rank_info
        self._store = store
        self._interruptions = Interruptions(allowed=rank_info.size == 1)
        self._stalls = Stalls(store, rank_info, stall_minutes, timeout_minutes)
        self._watch = Watch(store, rank_info, self._interruptions, self._stalls)
        self.note = self._stalls.note

    @contextmanager
    def together(self) -> Iterator[None]:
        """Handles signals, stalls and other ranks' failures for the job that runs inside."""
        with self._interruptions.catching_signals(), self._watch.running():
            try:
                yield
            except Exception as error:
                if (advice := explained(error, self._stalls.activity)) is error:
                    raise
                raise advice from error

    def take_number(self, counter: str) -> int:
        return self._store.add(f"counter/{counter}", 1) - 1

    def barrier(self) -> None:
        self.each(self._interruptions.raise_pending)

    def connect(self) -> None:
        connect(self._rank_info)

    def hold_interruptions(self) -> None:
        self._interruptions.held = True

    def release_interruptions(self) -> None:
        """Says that the weights are those of a finished step again, and raises if a request to stop has waited."""
        self._interruptions.held = False
        self.barrier()

    def recover_from(self, error: BaseException) -> bool:
        """Says whether the run can still be saved, and if so lifts the deadline for ending it."""
        if not self._interruptions.held:
            self._watch.met()
        return not self._interruptions.held


class OneRank(BaseRanks):
    """The ranks of a run with a single process."""

    def each(self, work: Callable[[], T]) -> T:
        return work()

    def gather(self, work: Callable[[], T]) -> list[T]:
        return [work()]

    def first(self, work: Callable[[], T]) -> T:
        return work()

    def exchange(self, outgoing: Mapping[int, T]) -> dict[int, T]:
        return dict(outgoing)


class ManyRanks(BaseRanks):
    """The ranks of a run with several processes. Values travel over gloo, which leaves the GPUs' collectives alone."""

    def __init__(self, rank_info: RankInfo, stall_minutes: float, timeout_minutes: float | None) -> None:
        self._connection = connect(rank_info)
        self._group = self._connection.meetings
        store = job_store(self._connection.store, next(_job_numbers))
        super().__init__(rank_info, store, stall_minutes, timeout_minutes)
        self._shared_failure: BaseException | None = None

    @contextmanager
    def together(self) -> Iterator[None]:
        if self.index:
            logging.getLogger("rlhf").setLevel(logging.ERROR)
            for name in ("rlhf.cluster", "rlhf.out_of_memory"):
                logging.getLogger(name).setLevel(logging.WARNING)
        try:
            with super().together(), self._watch.holding_lifeline(self._connection.lifeline):
                try:
                    yield
                except BaseException as error:
                    if error is not self._shared_failure:
                        self._watch.crash(error)
                    raise
        finally:
            dist.barrier(self._group)  # the store may be the first rank's, and must outlast the watches

    def each(self, work: Callable[[], T]) -> T:
        try:
            with self._interruptions.allowed():
                result, status = work(), _NO_FAILURE
        except BaseException as error:
            status = self._watch.announce(error)
        self._raise_if_any_failed(status)
        return result

    def _raise_if_any_failed(self, own_status: int) -> None:
        self._stalls.is_waiting = True
        dist.all_reduce(least := torch.tensor([own_status]), dist.ReduceOp.MIN, self._group)
        self._stalls.is_waiting = False
        if (status := int(least)) != _NO_FAILURE:
            self._watch.met()
            is_news = status > 128 and self.index == 0
            self._shared_failure = Stopped(signal.Signals(status - 128)) if is_news else AlreadyReportedError(status)
            raise self._shared_failure

    def gather(self, work: Callable[[], T]) -> list[T]:
        pickled = [b""] * self.size
        dist.all_gather_object(pickled, self.each(lambda: pickle.dumps(work())), self._group)
        return list(map(pickle.loads, pickled))

    def first(self, work: Callable[[], T]) -> T:
        results: list[Any] = []

        def work_if_first() -> bytes:
            results.append(None if self.index else work())
            return pickle.dumps(results[0])

        pickled = [self.each(work_if_first)]
        dist.broadcast_object_list(pickled, 0, self._group)
        result: T = pickle.loads(pickled[0]) if self.index else results[0]
        return result

    def exchange(self, outgoing: Mapping[int, T]) -> dict[int, T]:
        def pickle_for(rank: int) -> bytes:
            return pickle.dumps(outgoing[rank]) if rank in outgoing and rank != self.index else b""

        messages = self.each(lambda: list(map(pickle_for, range(self.size))))
        sizes, their_sizes = list(map(len, messages)), torch.zeros(self.size, dtype=torch.int64)
        dist.all_to_all_single(their_sizes, torch.tensor(sizes), group=self._group)
        sent = torch.from_numpy(np.frombuffer(bytearray().join(messages), np.uint8))
        received = sent.new_empty(int(their_sizes.sum()))
        dist.all_to_all_single(received, sent, their_sizes.tolist(), sizes, self._group)
        parts = enumerate(received.split(their_sizes.tolist()))
        incoming = {rank: pickle.loads(part.numpy().data) for rank, part in parts if len(part)}
        if self.index in outgoing:
            incoming[self.index] = outgoing[self.index]
        return {rank: incoming[rank] for rank in sorted(incoming)}

    def recover_from(self, error: BaseException) -> bool:
        """Saving takes all ranks, so all must have stopped at the same place."""
        return error is self._shared_failure and not self._interruptions.held
