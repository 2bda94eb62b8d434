"""The base class of the settings of every option in the `strategy` group."""

from abc import abstractmethod
from typing import ClassVar, Literal, NamedTuple

import torch

from rlhf.kernels.backends import dtype_of, has_bf16
from rlhf.protocols import Ranks, Strategy
from rlhf.settings import Settings
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.types import ParallelDims


class Footprint(NamedTuple):
    """The bytes that one parameter takes on each device, for the estimate of memory."""

    weights: float
    gradients: float
    optimizer: float  # under AdamW
    base: float  # in a linear layer under an adapter
    frozen: float  # in a model that isn't trained
    gathered: int = 0  # while a sharded one is in use
    unreduced: int = 0  # in a gradient that is kept whole during an update
    optimizer_extra: float = 0  # what the strategy itself holds beside any other optimizer's state
    ranks: int = 1  # that share the model
    dims: ParallelDims = ParallelDims()


class StrategySettings(Settings):
    """The settings of a strategy, which spreads a model's weights, gradients and optimizer state over the ranks."""

    name: ClassVar[str]

    precision: Literal["auto", "fp32", "bf16", "fp16"]

    @abstractmethod
    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> Strategy: ...

    def chosen(self, processes: int) -> "StrategySettings":
        """Returns the settings for so many processes, with `auto` resolved. Refuses a number that can't work."""
        return self

    def without_group_sizes(self) -> "StrategySettings":
        """Returns these settings for another set of ranks, which the sizes of their groups needn't divide."""
        whole = {"context_parallel": 1, "tensor_parallel": 1, "expert_parallel": 1, "shard_size": None}
        return self.model_copy(update={name: value for name, value in whole.items() if hasattr(self, name)})

    def default_processes(self, gpus: int) -> int:
        """Returns the number of processes to start on a node with so many GPUs, unless the user sets one."""
        return max(1, gpus)

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims()

    @property
    def ranks_per_sequence(self) -> int:
        """The number of ranks that share each sequence, under context and tensor parallelism."""
        return self.dims.context * self.dims.tensor

    @property
    def shards_weights(self) -> bool:
        return False

    def compute_dtype(self, device: torch.device) -> torch.dtype:
        return dtype_of(self.precision, has_bf16(device))

    def footprint(self, processes: int, compute_bytes: int, can_offload: bool) -> Footprint:
        """Returns the memory that a parameter takes. `can_offload` is false where host and device memory are one."""
        return Footprint(weights=4, gradients=4, optimizer=8, base=compute_bytes, frozen=compute_bytes)
