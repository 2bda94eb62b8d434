"""The hardware that memory is estimated for, which is this machine or a GPU that the `memory` keys name."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from pydantic import PositiveFloat, field_validator

from rlhf.errors import did_you_mean
from rlhf.kernels.backends import has_bf16
from rlhf.settings import Settings

GB = 1e9
# Each GPU's memory in GB, as sold. Most have a few percent more, which is left as a margin.
_GPUS = {
    "t4": 16,
    "v100-16gb": 16,
    "v100-32gb": 32,
    "l4": 24,
    "a10g": 24,
    "rtx4090": 24,
    "a100-40gb": 40,
    "l40s": 48,
    "a100-80gb": 80,
    "h100": 80,
    "h200": 141,
    "b200": 180,
    "mi300x": 192,
}
_WITHOUT_BF16 = ("t4", "v100")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Hardware:
    """A device and its node, with their memory in bytes. A size that isn't known is infinite."""

    name: str
    device: torch.device
    has_bf16: bool
    device_bytes: float
    host_bytes: float = float("inf")
    is_size_given: bool = False  # by memory.gigabytes

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"


UNNAMED_GPU = Hardware("a GPU that isn't named", torch.device("cuda"), True, float("inf"))


def in_gigabytes(size: float) -> str:
    """Formats a number of bytes as GB, without the unit."""
    return f"{size / GB:,.0f}" if size >= 100 * GB else f"{size / GB:.3g}"


def named_gpu(name: str) -> Hardware:
    return Hardware(name, torch.device("cuda"), not name.startswith(_WITHOUT_BF16), _GPUS[name] * GB)


def this_machine(device: torch.device) -> Hardware:
    host = min([psutil.virtual_memory().total, *_cgroup_limits()])
    if device.type == "cpu":
        return Hardware("this machine's CPU", device, False, host, host)
    gpu = torch.cuda.get_device_properties(device)
    return Hardware(gpu.name, device, has_bf16(device), gpu.total_memory, host)


def _cgroup_limits() -> list[int]:
    """Returns the memory limits that a container or a scheduler has set, under either version of cgroups."""
    limits = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                file = _CGROUPS / controllers / group / ("memory.limit_in_bytes" if controllers else "memory.max")
                with suppress(OSError, ValueError):
                    limits.append(int(file.read_text()))
    return limits


class MemorySettings(Settings):
    """The `memory` keys."""

    hardware: str | None
    gigabytes: PositiveFloat | None
    check: bool

    @field_validator("hardware")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name is not None and name.lower() not in _GPUS:
            raise ValueError(
                f"there is no such GPU.{did_you_mean(name.lower(), _GPUS)} For one that isn't among "
                f"{', '.join(_GPUS)}, name a like one and set memory.gigabytes"
            )
        return name and name.lower()

    def limited(self, hardware: Hardware) -> Hardware:
        """Returns the hardware with its device's memory replaced by `memory.gigabytes`, if that is set."""
        if self.gigabytes is None:
            return hardware
        limit = self.gigabytes * GB
        host = limit if hardware.is_cpu else hardware.host_bytes
        return replace(hardware, device_bytes=limit, host_bytes=host, is_size_given=True)
