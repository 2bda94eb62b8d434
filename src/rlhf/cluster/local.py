"""Runs on this machine, or as one of the ranks that torchrun has started."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from pydantic import PositiveFloat, PositiveInt

from rlhf.cluster.launch import launch
from rlhf.cluster.ranks import ManyRanks, OneRank
from rlhf.cluster.seat import Seat
from rlhf.errors import UserError
from rlhf.settings import Settings


class LocalSettings(Settings):
    processes: PositiveInt | None
    stall_minutes: PositiveFloat
    timeout_minutes: PositiveFloat | None

    def size(self, default: Callable[[int], int]) -> int:
        """The number of processes on all nodes. `default` gives it for a number of GPUs."""
        gpus = torch.cuda.device_count()
        if "LOCAL_WORLD_SIZE" in os.environ or Seat.given():
            here = os.environ.get("LOCAL_WORLD_SIZE", self.processes)
            if self.processes is not None and str(here) != str(self.processes):
                raise UserError(f"cluster.processes={self.processes}, but the launcher started {here}. Set it to null.")
            return (Seat.given() or Seat()).size
        if self.processes is not None and 0 < gpus < self.processes:
            raise UserError(f"cluster.processes={self.processes}, but only {gpus} GPUs are visible. Lower it.")
        return self.processes or default(gpus)

    def start(self, processes: int, work: Callable[[], None]) -> None:
        if processes == 1 or Seat.given():
            work()
        else:
            launch(processes, work)

    def ranks(self) -> OneRank:
        if seat := Seat.given():
            return ManyRanks(seat, self.stall_minutes, self.timeout_minutes)
        return OneRank(Seat(), dist.HashStore(), self.stall_minutes, self.timeout_minutes)
