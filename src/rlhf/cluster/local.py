"""Runs on this machine, or as one of the ranks that torchrun has started."""

import os
from collections.abc import Callable

from rlhf.cluster.base import ClusterSettings, Launch
from rlhf.cluster.devices import usable_gpus
from rlhf.cluster.launch import start_ranks
from rlhf.cluster.rank_info import RankInfo
from rlhf.errors import UserError


class LocalSettings(ClusterSettings):
    """The settings of `cluster=local`, which starts its own ranks unless torchrun has started this process."""

    def size(self, default: Callable[[int], int], engines_are_apart: bool, visible_gpus: int) -> int:
        if "LOCAL_WORLD_SIZE" in os.environ or RankInfo.from_environment():
            here = os.environ.get("LOCAL_WORLD_SIZE", self.processes)
            if self.processes is not None and str(here) != str(self.processes):
                raise UserError(f"cluster.processes={self.processes}, but the launcher started {here}. Set it to null.")
            return (RankInfo.from_environment() or RankInfo()).size
        return self._on_a_node(visible_gpus, default, engines_are_apart)

    def run(self, launch: Launch) -> None:
        if launch.processes == 1 or RankInfo.from_environment():
            launch.work()
        else:
            usable_gpus()  # a faulty driver is named once here, and not by every rank
            start_ranks(launch.processes, launch.work)
