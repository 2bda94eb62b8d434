"""What every option of the `strategy` group provides."""

from abc import abstractmethod
from typing import ClassVar, Literal, NamedTuple

import torch

from rlhf.kernels.backends import dtype_of, has_bf16
from rlhf.protocols import Ranks, Strategy
from rlhf.settings import Settings
from rlhf.strategies.optimizer import OptimizerSettings


class Footprint(NamedTuple):
    """The bytes that one parameter takes on each device."""

    weights: float
    gradients: float
    optimizer: float
    base: float  # in a linear layer under an adapter
    frozen: float  # in a model that isn't trained
    gathered: int = 0  # while a sharded one is in use


class StrategySettings(Settings):
    name: ClassVar[str]

    precision: Literal["auto", "fp32", "bf16"]

    @abstractmethod
    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> Strategy: ...

    def chosen(self, processes: int) -> "StrategySettings":
        """What runs on so many processes in all. A number that can't work is refused."""
        return self

    def without_group_sizes(self) -> "StrategySettings":
        """For another set of ranks, whose number these keys needn't divide."""
        whole = {"context_parallel": 1, "shard_size": None}
        return self.model_copy(update={name: value for name, value in whole.items() if hasattr(self, name)})

    def default_processes(self, gpus: int) -> int:
        return max(1, gpus)

    @property
    def ranks_per_sequence(self) -> int:
        return 1

    @property
    def shards_weights(self) -> bool:
        return False

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        return dtype_of(self.precision, has_bf16(device))

    def footprint(self, processes: int, compute_bytes: int, can_offload: bool) -> Footprint:
        return Footprint(weights=4, gradients=4, optimizer=8, base=compute_bytes, frozen=compute_bytes)
