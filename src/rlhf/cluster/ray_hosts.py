"""Engines with GPUs of their own as Ray actors, anywhere in the cluster. Each ends with the rank that started it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.placement_group import PlacementGroup

from rlhf.cluster.hosts import NodeHosts, unwrapped
from rlhf.cluster.ray_actors import Lodger, in_bundle, join, reserve
from rlhf.cluster.ray_teams import RayTeam
from rlhf.errors import WorkerLostError, first_line
from rlhf.protocols import Host, Ranks, Team


class _ActorHost:
    def __init__(self, group: PlacementGroup, index: int, bundle: dict[str, float]) -> None:
        join()
        self._actor = in_bundle(Lodger, group, index, bundle)

    def submit(self, method: str, *args: Any) -> Callable[[], Any]:
        pending = self._actor.call.remote(method, *args)

        def result() -> Any:
            while not ray.wait([pending], timeout=0.2)[0]:
                pass  # in Python again, where a request to stop can raise
            try:
                return unwrapped(ray.get(pending))
            except RayActorError as error:
                raise WorkerLostError(f"An engine's actor died: {first_line(error)}") from error

        return result

    def close(self) -> None:
        ray.kill(self._actor)


class RayHosts(NodeHosts):
    def __init__(self, ranks: Ranks, wait_minutes: float, apart: Mapping[str, int]) -> None:
        super().__init__(ranks)
        self._wait_minutes = wait_minutes
        self._apart = apart

    def address(self) -> str:
        join()
        return str(ray.util.get_node_ip_address())

    def is_apart(self, role: str) -> bool:
        return self._apart[role] > 0

    def team(self, role: str, make: Callable[[Ranks], object]) -> Team:
        return RayTeam(role, self._apart[role], make, self._ranks, self._wait_minutes)

    def gpus(self, is_shared: bool) -> tuple[int, int]:
        """By default, engines that are apart get as many as the trainer, or what the run's other parts leave."""
        trainers, on_a_node = super().gpus(is_shared=True)
        if is_shared:
            return trainers, on_a_node

        def left() -> int:
            join()
            return int(ray.cluster_resources().get("GPU", 0)) - trainers - sum(self._apart.values())

        return min(trainers, self._ranks.first(left)), on_a_node

    def place(self, count: int, gpus: int, is_shared: bool) -> list[tuple[int, Callable[[], Host]]]:
        if is_shared:
            return super().place(count, gpus, is_shared)
        bundle: dict[str, float] = {"CPU": 1} | ({"GPU": gpus} if gpus else {})

        def reserved() -> PlacementGroup:
            join()
            return reserve("The engines ask for", count, bundle, "PACK", self._wait_minutes)

        group = self._ranks.first(reserved)
        return [(n * self._ranks.size // count, partial(_ActorHost, group, n, bundle)) for n in range(count)]
