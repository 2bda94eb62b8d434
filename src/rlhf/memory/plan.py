"""All that decides a run's memory, in a form that advice can vary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from rlhf.algorithms.base import Requirements
from rlhf.generators.base import GeneratorSettings
from rlhf.kernels.backends import dtype_of
from rlhf.memory.hardware import Hardware
from rlhf.models.pretrained import ModelSettings, Pretrained
from rlhf.models.size import ModelSize
from rlhf.protocols import Workload
from rlhf.strategies.base import StrategySettings


@dataclass(frozen=True)
class RewardModel:
    parameters: int
    precision: str
    is_offloaded: bool


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    nodes: int
    processes_per_node: int
    can_add_nodes: bool
    apart: Mapping[str, int]  # processes, by role
    strategy: StrategySettings
    model: ModelSettings
    policy: Pretrained | None  # None where only rewards run
    requirements: Requirements | None  # None where nothing is trained
    reward_models: Mapping[str, RewardModel]
    generator: GeneratorSettings
    engines_are_apart: bool
    is_asynchronous: bool  # so that each engine holds the reward models too
    batch_size: int
    micro_batch_tokens: int | Literal["auto"]
    workload: Workload
    scale: float = 1.0  # of the policy and its companions, to see how smaller ones would do

    @property
    def processes(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.strategy.precision, self.hardware.has_bf16)

    @property
    def capacity(self) -> float:
        """Of one process."""
        return self.hardware.device_bytes / (self.processes_per_node if self.hardware.is_cpu else 1)

    def size(self, model: Pretrained) -> ModelSize:
        return model.size.scaled_to(self.scale * model.size.parameters)

    def trained_parameters(self, model: Pretrained) -> float:
        size = self.size(model)
        return self.model.lora.rank * size.adapter_per_rank or size.parameters
