"""What every option of the `strategy` group provides."""

from abc import abstractmethod
from typing import ClassVar, Literal

import torch

from rlhf.protocols import Ranks, Strategy
from rlhf.settings import Settings
from rlhf.strategies.optimizer import OptimizerSettings


class StrategySettings(Settings):
    name: ClassVar[str]

    precision: Literal["auto", "fp32", "bf16"]

    @abstractmethod
    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> Strategy: ...

    def chosen(self, processes: int) -> "StrategySettings":
        """What runs on so many processes in all. A number that can't work is refused."""
        return self

    def undivided(self) -> "StrategySettings":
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
        native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        bf16 = native_bf16 if self.precision == "auto" else self.precision == "bf16"
        return torch.bfloat16 if bf16 else torch.float32
