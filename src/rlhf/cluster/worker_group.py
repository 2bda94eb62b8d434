"""Lets the trainer's ranks call the workers of a role that is placed apart, such as the critic's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from rlhf.cluster.handles import wait_for_all
from rlhf.errors import WorkerLostError
from rlhf.protocols import Handle, Ranks
from rlhf.shares import locate, share_index


class WorkerGroup:
    """The handles to all the workers of one role. All of the trainer's ranks call its methods together."""

    def __init__(self, role: str, handles: Sequence[Handle], ranks: Ranks) -> None:
        self._role = role
        self._handles = handles
        self._ranks = ranks
        self._failure: WorkerLostError | None = None

    def scatter(self, method: str, items: Sequence[Any], *args: Any) -> list[Any]:
        """Spreads the ranks' items evenly over the workers. Each rank sends its own straight to where they belong.

        A worker's method gets a list of items, and then `args`. Returns the results of this rank's calls, in order.
        """
        start, total = locate(self._ranks, len(items))
        chunks: dict[int, list[Any]] = defaultdict(list)
        for position, item in enumerate(items, start):
            chunks[share_index(position, total, len(self._handles))].append(item)

        def call() -> list[Any]:
            futures = [self._handles[worker].submit(method, chunk, *args) for worker, chunk in chunks.items()]
            return wait_for_all(self._role, futures)

        return self._ranks.each(call)

    def broadcast(self, method: str, *args: Any) -> Callable[[], Any]:
        """Starts one call on every worker, in which they may use collectives.

        The function that is returned waits for them all, and gives the first worker's result.
        """
        futures = [] if self._ranks.index else [handle.submit(method, *args) for handle in self._handles]
        return lambda: self._ranks.first(lambda: self._wait(futures))

    def _wait(self, futures: Sequence[Future[Any]]) -> Any:
        if self._failure is not None:
            raise self._failure
        try:
            return wait_for_all(self._role, futures)[0]
        except WorkerLostError as error:
            if len(futures) > 1:  # the other workers may be stuck in a collective, and would answer no later call
                self._failure = error
            raise

    def close(self) -> None:
        if self._ranks.index == 0:
            for handle in self._handles:
                handle.close()
