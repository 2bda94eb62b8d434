"""The ranks of a run, as one of them sees it: where they meet, and how they stop together."""

import itertools
import logging
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from rlhf.cluster.interruptions import Interruptions
from rlhf.cluster.rank_info import RankInfo, connect, job_store
from rlhf.cluster.stalls import Stalls
from rlhf.cluster.watch import Watch, explained
from rlhf.errors import AlreadyReportedError, Stopped
from rlhf.types import T

_job_numbers = itertools.count()


class OneRank:
    def __init__(
        self, rank_info: RankInfo, store: dist.Store, stall_minutes: float, timeout_minutes: float | None = None
    ) -> None:
        self.index, self.size, self.device = rank_info.rank, rank_info.size, rank_info.device()
        self._rank_info = rank_info
        self._interruptions = Interruptions(allowed=rank_info.size == 1)
        self._stalls = Stalls(store, rank_info, stall_minutes, timeout_minutes)
        self._watch = Watch(store, rank_info, self._interruptions, self._stalls)
        self.note = self._stalls.note

    @contextmanager
    def together(self) -> Iterator[None]:
        """The whole of a job goes inside."""
        with self._interruptions.catching_signals(), self._watch.running():
            try:
                yield
            except Exception as error:
                if (advice := explained(error, self._stalls.activity)) is error:
                    raise
                raise advice from error

    def each(self, work: Callable[[], T]) -> T:
        return work()

    def gather(self, work: Callable[[], T]) -> list[T]:
        return [work()]

    def first(self, work: Callable[[], T]) -> T:
        result: Any = self.gather(lambda: None if self.index else work())[0]
        return result  # type: ignore[no-any-return]

    def barrier(self) -> None:
        self.each(self._interruptions.raise_pending)

    def connect(self) -> None:
        connect(self._rank_info)

    def hold(self) -> None:
        """From here to `release` the weights are between two steps, or being saved, so a request to stop waits."""
        self._interruptions.held = True

    def release(self) -> None:
        self._interruptions.held = False
        self.barrier()

    def recover_from(self, error: BaseException) -> bool:
        """Says whether the run can still be saved, and if so lifts the deadline for ending it."""
        if not self._interruptions.held:
            self._watch.met()
        return not self._interruptions.held


class ManyRanks(OneRank):
    def __init__(self, rank_info: RankInfo, stall_minutes: float, timeout_minutes: float | None) -> None:
        self._connection = connect(rank_info)
        store = job_store(self._connection.store, next(_job_numbers))
        super().__init__(rank_info, store, stall_minutes, timeout_minutes)
        self._shared_failure: BaseException | None = None

    @contextmanager
    def together(self) -> Iterator[None]:
        if self.index:
            logging.getLogger("rlhf").setLevel(logging.ERROR)
            logging.getLogger("rlhf.cluster").setLevel(logging.WARNING)
        try:
            with super().together(), self._watch.holding_lifeline(self._connection.lifeline):
                try:
                    yield
                except BaseException as error:
                    if error is not self._shared_failure:
                        self._watch.crash(error)
                    raise
        finally:
            dist.barrier(self._connection.meetings)  # the store may be the first rank's, and must outlast the watches

    def each(self, work: Callable[[], T]) -> T:
        own: list[T] = []
        self.gather(lambda: own.append(work()))
        return own[0]

    def gather(self, work: Callable[[], T]) -> list[T]:
        try:
            with self._interruptions.allowed():
                outcome = 0, pickle.dumps(work())
        except BaseException as error:
            outcome = self._watch.announce(error), b""
        outcomes = [outcome] * self.size
        self._stalls.is_waiting = True
        dist.all_gather_object(outcomes, outcome, self._connection.meetings)
        self._stalls.is_waiting = False
        if status := min((status for status, _ in outcomes if status), default=0):
            self._watch.met()
            is_news = status > 128 and self.index == 0
            self._shared_failure = Stopped(signal.Signals(status - 128)) if is_news else AlreadyReportedError(status)
            raise self._shared_failure
        return [pickle.loads(result) for _, result in outcomes]

    def recover_from(self, error: BaseException) -> bool:
        """Saving takes all ranks, so all must have stopped at the same place."""
        return error is self._shared_failure and not self._interruptions.held
