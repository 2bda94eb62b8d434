"""The keys of `cluster=ray`. Ray itself is imported only when a job starts."""

import os
from collections.abc import Callable

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rlhf.cluster.base import ClusterSettings, Launch
from rlhf.errors import require
from rlhf.protocols import Hosts, Ranks
from rlhf.settings import Settings

OWN_CPUS = 256  # a Ray of our own shares its nodes with nobody, and its CPUs are only a count


def prepare_for_ray(is_one_machine: bool) -> None:
    """Before Ray is imported. On one machine it then listens on loopback."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    for name in ("RAY_enable_worker_prestart", "RAY_prestart_worker_first_driver"):
        os.environ.setdefault(name, "0")  # or a Ray of our own would start a process for each CPU
    if shown := os.environ.get("ROCR_VISIBLE_DEVICES"):  # as Slurm sets it; Ray won't start without HIP's, within it
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(len(shown.split(","))))))
    if is_one_machine:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


class ApartSettings(Settings):
    critic: NonNegativeInt
    reference: NonNegativeInt
    reward: NonNegativeInt


class RaySettings(ClusterSettings):
    apart: ApartSettings
    address: str | None
    nodes: PositiveInt
    gpus_per_node: NonNegativeInt | None
    max_restarts: NonNegativeInt
    wait_minutes: PositiveFloat
    variables: tuple[str, ...] = ()

    @property
    def node_gpus(self) -> int:
        return torch.cuda.device_count() if self.gpus_per_node is None else self.gpus_per_node

    def size(self, default: Callable[[int], int], engines_are_apart: bool, visible_gpus: int) -> int:
        """Engines may be on any node, so a trainer that was asked to fill its own may."""
        gpus = visible_gpus if self.gpus_per_node is None else self.gpus_per_node
        return self.nodes * self._on_a_node(gpus, default, engines_are_apart and self.processes is None)

    def check(self) -> None:
        require("ray", "ray", "cluster=ray")

    def run(self, launch: Launch) -> None:
        self.check()
        address = self.address or os.environ.get("RAY_ADDRESS")
        prepare_for_ray(is_one_machine=not address)
        from rlhf.cluster.ray_nodes import connected, run_on_nodes

        with connected(address):
            run_on_nodes(self, launch)

    def hosts(self, ranks: Ranks) -> Hosts:
        from rlhf.cluster.ray_hosts import RayHosts

        return RayHosts(ranks, self.wait_minutes, dict(self.apart))
