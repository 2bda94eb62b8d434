"""The base class of the `cluster` group, whose options start a job's ranks locally, on Ray or on Slurm."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist
from pydantic import PositiveFloat, PositiveInt

from rlhf.cluster.devices import describe_device, usable_gpus
from rlhf.cluster.rank_info import RankInfo
from rlhf.cluster.ranks import BaseRanks, ManyRanks, OneRank
from rlhf.cluster.resources import NodeResources
from rlhf.errors import UserError
from rlhf.protocols import Ranks, ResourcePool
from rlhf.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A job, as a cluster sees it: `processes` ranks, each of which calls `work`."""

    work: Callable[[], None]
    processes: int
    output_dir: str
    variables: tuple[str, ...] = ()  # environment variables that the settings name, such as a judge's key


class ClusterSettings(Settings):
    """The `cluster` keys that all options share, and what each option must be able to do."""

    processes: PositiveInt | None
    stall_minutes: PositiveFloat
    timeout_minutes: PositiveFloat | None

    @abstractmethod
    def size(self, default: Callable[[int], int], engines_are_apart: bool, visible_gpus: int) -> int:
        """Returns the number of ranks on all nodes. `default` gives a node's ranks for its number of GPUs."""

    def check(self) -> None:
        """Refuses a machine that lacks what it takes to start a job."""

    @abstractmethod
    def run(self, launch: Launch) -> None:
        """Starts the job's ranks and waits for them. It raises unless the job was done."""

    def ranks(self) -> BaseRanks:
        """Joins the run's other ranks, if it has any."""
        rank_info = RankInfo.from_environment() or RankInfo()
        device = describe_device(rank_info.device())
        if (asked := getattr(self, "gpus_per_node", None)) and not usable_gpus():
            raise UserError(
                f"cluster.gpus_per_node={asked}, but rank {rank_info.rank} would run on the {device}. "
                "Check that node's driver with nvidia-smi, and that its torch is built for GPUs."
            )
        if rank_info.rank == 0:
            log.info("Device: %s.", device)
        if rank_info.size > 1:
            return ManyRanks(rank_info, self.stall_minutes, self.timeout_minutes)
        return OneRank(rank_info, dist.HashStore(), self.stall_minutes, self.timeout_minutes)

    @property
    def roles_apart(self) -> dict[str, int]:
        """The roles that have processes of their own, such as the critic, and how many each has."""
        return {role: processes for role, processes in getattr(self, "apart", []) if processes}

    def resources(self, ranks: Ranks) -> ResourcePool:
        """Returns the devices on which engines and other workers can be started."""
        return NodeResources(ranks)

    def _on_a_node(self, gpus: int, default: Callable[[int], int], engines_are_apart: bool) -> int:
        """Returns the number of ranks on one node. By default, engines that are apart get half of its GPUs."""
        processes = self.processes or default(gpus // 2 if engines_are_apart else gpus)
        if 0 < gpus < processes:
            raise UserError(f"cluster.processes={processes}, but only {gpus} GPUs are visible. Lower it.")
        if engines_are_apart and gpus == processes:
            raise UserError(
                f"The engines need GPUs of their own, but the trainer takes all {gpus} of a node. Lower "
                "cluster.processes, or set generator.placement=shared and algorithm.max_staleness=0."
            )
        return processes
