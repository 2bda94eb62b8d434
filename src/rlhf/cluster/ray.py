"""The keys of `cluster=ray`. Ray itself is imported only when a job starts."""

import os
from collections.abc import Callable

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from rlhf.cluster.base import ClusterSettings, Launch
from rlhf.cluster.ray_setup import TrainerNodes, prepare_for_ray
from rlhf.errors import require
from rlhf.protocols import Ranks, ResourcePool
from rlhf.settings import Settings


class ApartSettings(Settings):
    """The `cluster.apart` keys: how many processes of its own each role gets. With 0 it runs in the trainer's."""

    critic: NonNegativeInt
    reference: NonNegativeInt
    reward: NonNegativeInt
    teacher: NonNegativeInt = 0


class RaySettings(ClusterSettings):
    """The settings of `cluster=ray`, which runs the ranks on a Ray cluster, or on a Ray that it starts itself."""

    apart: ApartSettings
    address: str | None
    nodes: PositiveInt
    gpus_per_node: NonNegativeInt | None
    max_restarts: NonNegativeInt
    wait_minutes: PositiveFloat
    variables: tuple[str, ...] = ()

    @property
    def trainer_nodes(self) -> TrainerNodes:
        gpus = (torch.cuda.device_count() or None) if self.gpus_per_node is None else self.gpus_per_node
        return TrainerNodes(self.nodes, gpus, self.wait_minutes, self.max_restarts, self.variables)

    def size(self, default: Callable[[int], int], engines_are_apart: bool, visible_gpus: int) -> int:
        """Returns the number of ranks. Engines can go to other nodes, so `processes` may take all of a node's GPUs."""
        gpus = visible_gpus if self.gpus_per_node is None else self.gpus_per_node
        return self.nodes * self._on_a_node(gpus, default, engines_are_apart and self.processes is None)

    def check(self) -> None:
        require("ray", "ray", "cluster=ray")

    def run(self, launch: Launch) -> None:
        self.check()
        address = self.address or os.environ.get("RAY_ADDRESS")
        prepare_for_ray(is_one_machine=not address)
        from rlhf.cluster.ray_actors import connected
        from rlhf.cluster.ray_nodes import run_on_nodes

        with connected(address):
            run_on_nodes(self.trainer_nodes, launch)

    def resources(self, ranks: Ranks) -> ResourcePool:
        from rlhf.cluster.ray_resources import RayResources

        return RayResources(ranks, self.wait_minutes, dict(self.apart))
