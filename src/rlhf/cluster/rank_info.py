"""This process's place among the ranks, from a launcher's environment, and its connection to the others."""

import atexit
import functools
import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from rlhf.cluster.devices import usable_gpus
from rlhf.cluster.network import choose_interface, stay_on_loopback
from rlhf.errors import UserError, first_line

# Our own launcher's ranks find each other through a file: torch's TCP store asks DNS even about loopback.
STORE = "RLHF_STORE"
_FOREVER = timedelta(days=365)


@dataclass(frozen=True)
class RankInfo:
    """A process's rank, the number of ranks in the run (the world size), and its rank within its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @staticmethod
    def from_environment() -> "RankInfo | None":
        """Reads torchrun's variables. Returns None unless a launcher started this process as one of several."""
        if os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        needed = ["RANK", "LOCAL_RANK", *([] if STORE in os.environ else ["MASTER_ADDR", "MASTER_PORT"])]
        if missing := [name for name in needed if name not in os.environ]:
            raise UserError(f"WORLD_SIZE is set, but not {', '.join(missing)}. Start with torchrun, or unset it.")
        return RankInfo(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @property
    def node(self) -> int:
        """A number that identifies this rank's node: the rank of that node's first process."""
        return self.rank - self.local_rank

    def device(self) -> torch.device:
        """Returns this rank's GPU, or the CPU if there is none. ROCm builds of torch call their GPUs cuda too."""
        if not (gpus := usable_gpus()):
            return torch.device("cpu")
        if self.local_rank >= gpus:
            raise UserError(f"Local rank {self.local_rank} has no GPU: {gpus} are visible. Start fewer processes.")
        return torch.device("cuda", self.local_rank)


def backend_for(device: torch.device) -> str:
    """Names torch.distributed's backends: NCCL (RCCL under ROCm) for GPUs, and gloo for tensors on the CPU."""
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"


@dataclass(frozen=True)
class Connection:
    """The key-value store and the two gloo groups through which a run's ranks coordinate.

    Ranks wait for each other in `meetings`, which never times out, so the devices' collectives never wait long.
    `lifeline` is idle until the run ends, and breaks as soon as a rank dies.
    """

    store: dist.Store
    meetings: dist.ProcessGroup
    lifeline: dist.ProcessGroup


def _store(rank_info: RankInfo) -> dist.Store:
    if rank_info.size == 1:
        return dist.HashStore()
    return dist.FileStore(os.environ[STORE]) if STORE in os.environ else next(dist.rendezvous("env://"))[0]


def job_store(store: dist.Store, job: int) -> dist.Store:
    """Returns a part of the store for one job and attempt, since torchrun keeps its store when it restarts ranks."""
    return dist.PrefixStore(f"rlhf/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{job}", store)


@functools.cache
def connect(rank_info: RankInfo) -> Connection:
    """Sets up torch.distributed. The connection lasts as long as the process, through all jobs of a sweep."""
    device = rank_info.device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        store = _store(rank_info)
        if rank_info.size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(rank_info.size):
            stay_on_loopback()
        else:
            choose_interface(job_store(store, -1), rank_info.rank, rank_info.size)
        dist.init_process_group(
            backend_for(device), store=job_store(store, -1), rank=rank_info.rank, world_size=rank_info.size
        )
    except dist.DistError as error:
        raise UserError(f"Rank {rank_info.rank} can't reach the others: {first_line(error)}") from error
    atexit.register(dist.destroy_process_group)
    return Connection(store, *(dist.new_group(backend="gloo", timeout=_FOREVER) for _ in range(2)))
