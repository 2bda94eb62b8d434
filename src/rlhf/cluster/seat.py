"""This process's place among the ranks, from a launcher's environment, and its connection to the others."""

import atexit
import functools
import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from rlhf.errors import UserError, first_line

# Our own launcher's ranks find each other through a file: torch's TCP store asks DNS even about loopback.
STORE = "RLHF_STORE"
SPANS_NODES = "RLHF_SPANS_NODES"  # set where ranks on one node may have engines on another
_FOREVER = timedelta(days=365)


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @staticmethod
    def given() -> "Seat | None":
        """None unless a launcher started this process as one of several."""
        if os.environ.get("WORLD_SIZE", "1") == "1":
            return None
        needed = ["RANK", "LOCAL_RANK", *([] if STORE in os.environ else ["MASTER_ADDR", "MASTER_PORT"])]
        if missing := [name for name in needed if name not in os.environ]:
            raise UserError(f"WORLD_SIZE is set, but not {', '.join(missing)}. Start with torchrun, or unset it.")
        return Seat(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @property
    def node(self) -> int:
        return self.rank - self.local_rank

    def device(self) -> torch.device:
        """ROCm builds of torch call their GPUs cuda too."""
        if not torch.cuda.is_available():
            return torch.device("cpu")
        gpus = torch.cuda.device_count()
        if self.local_rank >= gpus:
            raise UserError(f"Local rank {self.local_rank} has no GPU: {gpus} are visible. Start fewer processes.")
        return torch.device("cuda", self.local_rank)


def backend_for(device: torch.device) -> str:
    """Under ROCm, `nccl` is RCCL. Offloaded tensors and checkpoints need gloo beside it."""
    return "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"


def stay_on_loopback() -> None:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    for library in ("GLOO",) if SPANS_NODES in os.environ else ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", loopback)


@dataclass(frozen=True)
class Connection:
    """Ranks wait for each other in `meetings`, which never times out, so the devices' collectives never wait long."""

    store: dist.Store
    meetings: dist.ProcessGroup
    lifeline: dist.ProcessGroup


def _store(seat: Seat) -> dist.Store:
    if seat.size == 1:
        return dist.HashStore()
    return dist.FileStore(os.environ[STORE]) if STORE in os.environ else next(dist.rendezvous("env://"))[0]


def job_store(store: dist.Store, job: int) -> dist.Store:
    """torchrun keeps its store when it restarts the ranks."""
    return dist.PrefixStore(f"rlhf/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{job}", store)


@functools.cache
def connect(seat: Seat) -> Connection:
    """Lasts as long as the process, through all jobs of a sweep."""
    device = seat.device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if seat.size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(seat.size):
        stay_on_loopback()
    try:
        store = _store(seat)
        dist.init_process_group(backend_for(device), store=job_store(store, -1), rank=seat.rank, world_size=seat.size)
    except dist.DistError as error:
        raise UserError(f"Rank {seat.rank} can't reach the others: {first_line(error)}") from error
    atexit.register(dist.destroy_process_group)
    return Connection(store, *(dist.new_group(backend="gloo", timeout=_FOREVER) for _ in range(2)))
