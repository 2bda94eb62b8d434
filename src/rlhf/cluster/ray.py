"""The keys of `cluster=ray`. Ray itself is imported only when a job starts."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rlhf.cluster.base import ClusterSettings, Launch, in_turn
from rlhf.errors import require
from rlhf.protocols import Hosts, Ranks


class RaySettings(ClusterSettings):
    address: str | None
    nodes: PositiveInt
    gpus_per_node: NonNegativeInt | None
    max_restarts: NonNegativeInt
    wait_minutes: PositiveFloat

    @property
    def trainer_gpus(self) -> int:
        """Of a node."""
        return torch.cuda.device_count() if self.gpus_per_node is None else self.gpus_per_node

    def size(self, default: Callable[[int], int], engines_are_apart: bool) -> int:
        halved = engines_are_apart and self.gpus_per_node is None
        return self.nodes * self._on_a_node(self.trainer_gpus, default, halved)

    def run(self, launches: Sequence[Launch]) -> list[Launch]:
        require("ray", "ray", "cluster=ray")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if not (address := self.address or os.environ.get("RAY_ADDRESS")):
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps a Ray of our own on loopback
        from rlhf.cluster.ray_nodes import connected, run_on_nodes

        with connected(address):
            return in_turn(launches, partial(run_on_nodes, self))

    def hosts(self, ranks: Ranks) -> Hosts:
        from rlhf.cluster.ray_hosts import RayHosts

        return RayHosts(ranks, self.wait_minutes)
