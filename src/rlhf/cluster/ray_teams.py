"""A model apart from the trainer: Ray actors with a GPU each, which are ranks to each other. Rank 0 drives them."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import torch.distributed as dist
from ray.exceptions import RayActorError

from rlhf.cluster.hosts import unwrapped
from rlhf.cluster.rank_info import RankInfo
from rlhf.cluster.ranks import ManyRanks, OneRank
from rlhf.cluster.ray_actors import Lodger, free_port, in_bundle, join, reserve
from rlhf.errors import WorkerLostError
from rlhf.process_log import die
from rlhf.protocols import Ranks


class _Member(Lodger):
    def address(self) -> tuple[str, int]:
        return free_port()


def _seated(make: Callable[[Ranks], object], rank_info: RankInfo, address: tuple[str, int]) -> object:
    place = {"RANK": rank_info.rank, "LOCAL_RANK": 0, "WORLD_SIZE": rank_info.size, "MASTER_ADDR": address[0]}
    os.environ.update({name: str(value) for name, value in (place | {"MASTER_PORT": address[1]}).items()})
    return make(
        ManyRanks(rank_info, math.inf, None) if rank_info.size > 1 else OneRank(rank_info, dist.HashStore(), math.inf)
    )


class RayTeam:
    def __init__(
        self, role: str, size: int, make: Callable[[Ranks], object], ranks: Ranks, wait_minutes: float
    ) -> None:
        self._role = role
        self._ranks = ranks
        self._actors: list[Any] = []
        self._failure: WorkerLostError | None = None
        ranks.first(partial(self._start, size, make, wait_minutes))

    def _start(self, size: int, make: Callable[[Ranks], object], wait_minutes: float) -> None:
        join()
        bundle: dict[str, float] = {"CPU": 1} | ({"GPU": 1} if self._ranks.device.type == "cuda" else {})
        group = reserve(f"cluster.apart.{self._role} asks for", size, bundle, "PACK", wait_minutes)
        self._actors = [in_bundle(_Member, group, index, bundle) for index in range(size)]
        address = ray.get(self._actors[0].address.remote())
        seats = [partial(_seated, make, RankInfo(index, size), address) for index in range(size)]
        self._await([actor.call.remote("__init__", each) for actor, each in zip(self._actors, seats, strict=True)])

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        shared = [ray.put(each) for each in args] if self._actors else []
        pending = [actor.call.remote(method, *shared) for actor in self._actors]
        return lambda: self._ranks.first(partial(self._await, pending))

    def _await(self, pending: list[Any]) -> Any:
        """In the order that they end, since the others may wait for ever for one that has died."""
        waiting = pending
        try:
            while waiting and self._failure is None:
                done, waiting = ray.wait(waiting, timeout=0.2)
                for _, error in ray.get(done):
                    if isinstance(error, WorkerLostError) and len(pending) > 1:
                        self._failure = error  # the others may be stuck in a collective, and could save nothing
                        ray.get(ray.wait(pending, num_returns=len(pending), timeout=2)[0])  # was a death its cause?
                    elif error is not None:
                        raise error
        except RayActorError as error:
            die(f"The {self._role} was lost: {error}")
        if self._failure is not None:
            raise self._failure
        return unwrapped(ray.get(pending[0]))

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
