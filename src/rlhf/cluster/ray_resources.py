"""Starts workers as Ray actors, anywhere in the cluster. Each ends with the rank that started it."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
import torch.distributed as dist
from ray.exceptions import RayActorError
from ray.util.placement_group import PlacementGroup

from rlhf.cluster.handles import START, WorkerRunner, unwrap, wait_for_all
from rlhf.cluster.rank_info import RankInfo
from rlhf.cluster.ranks import ManyRanks, OneRank
from rlhf.cluster.ray_actors import Actor, free_port, in_bundle, join, reserve
from rlhf.cluster.resources import NodeResources
from rlhf.errors import first_line
from rlhf.protocols import Handle, Ranks


class _WorkerActor(WorkerRunner, Actor):
    """A Ray actor that holds one worker."""

    def free_port(self) -> tuple[str, int]:
        return free_port()


class RayHandle:
    """A handle to a worker on a Ray actor. A copy that is sent to another rank calls the same worker."""

    def __init__(self, name: str, group: PlacementGroup, index: int, bundle: dict[str, float]) -> None:
        join()
        self._name = name
        self._actor = in_bundle(_WorkerActor, group, index, bundle)

    def free_port(self) -> tuple[str, int]:
        """Returns the actor's address, with a port on which it could listen."""
        address: tuple[str, int] = ray.get(self._actor.free_port.remote())
        return address

    def start(self, build: Callable[[], object]) -> Future[None]:
        return self.submit(START, build)

    def submit(self, method: str, *args: Any) -> Future[Any]:
        return unwrap(self._actor.call.remote(method, *args).future(), self._describe_death)

    def _describe_death(self, error: BaseException) -> str | None:
        return f"{self._name} died: {first_line(error)}" if isinstance(error, RayActorError) else None

    def close(self) -> None:
        ray.kill(self._actor)


class RayResources(NodeResources):
    """`apart` gives the number of actors for each of the critic, the reference and the reward."""

    def __init__(self, ranks: Ranks, wait_minutes: float, apart: Mapping[str, int]) -> None:
        super().__init__(ranks)
        self._wait_minutes = wait_minutes
        self._apart = apart

    def address(self) -> str:
        join()
        return str(ray.util.get_node_ip_address())

    def engine_gpus(self, is_shared: bool) -> tuple[int, int]:
        """By default, engines with GPUs of their own get as many as the trainer, or what the other parts leave."""
        trainers, on_a_node = super().engine_gpus(is_shared=True)
        if is_shared:
            return trainers, on_a_node

        def left() -> int:
            join()
            return int(ray.cluster_resources().get("GPU", 0)) - trainers - sum(self._apart.values())

        return min(trainers, self._ranks.first(left)), on_a_node

    def place_engines(self, count: int, gpus: int, is_shared: bool) -> list[tuple[int, Callable[[], Handle]]]:
        if is_shared:
            return super().place_engines(count, gpus, is_shared)
        bundle = _bundle(gpus)
        self._ranks.each(join)
        group = self._ranks.first(lambda: reserve("The engines ask for", count, bundle, "PACK", self._wait_minutes))
        handle = partial(RayHandle, "An engine's actor", group)
        return [(engine * self._ranks.size // count, partial(handle, engine, bundle)) for engine in range(count)]

    def start_workers(self, role: str, build: Callable[[Ranks], object]) -> list[Handle]:
        """Gives each worker one GPU. The first rank starts them all."""
        count, bundle = self._apart[role], _bundle(gpus=int(self._ranks.device.type == "cuda"))

        def start() -> list[Handle]:
            group = reserve(f"cluster.apart.{role} asks for", count, bundle, "PACK", self._wait_minutes)
            handles = [RayHandle("Its actor", group, index, bundle) for index in range(count)]
            build_rank = partial(_build_as_a_rank, build, handles[0].free_port())
            starts = [handle.start(partial(build_rank, RankInfo(rank, count))) for rank, handle in enumerate(handles)]
            wait_for_all(role, starts)
            return list(handles)

        self._ranks.each(join)
        return self._ranks.first(start)


def _bundle(gpus: int) -> dict[str, float]:
    return {"CPU": 1} | ({"GPU": gpus} if gpus else {})


def _build_as_a_rank(build: Callable[[Ranks], object], address: tuple[str, int], rank_info: RankInfo) -> object:
    """Runs on an actor, which first joins the other actors of its role."""
    host, port = address
    os.environ.update(RANK=str(rank_info.rank), LOCAL_RANK="0", WORLD_SIZE=str(rank_info.size))
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    if rank_info.size == 1:
        return build(OneRank(rank_info, dist.HashStore(), stall_minutes=math.inf))
    return build(ManyRanks(rank_info, stall_minutes=math.inf, timeout_minutes=None))
