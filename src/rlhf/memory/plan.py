"""The input of the memory estimate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from rlhf.algorithms.base import Requirements
from rlhf.generators.base import GeneratorSettings
from rlhf.kernels.backends import dtype_of
from rlhf.memory.hardware import Hardware
from rlhf.memory.images import ImageLoad
from rlhf.models.pretrained import Pretrained
from rlhf.models.settings import ModelSettings
from rlhf.models.size import ModelSize
from rlhf.protocols import Workload
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.whole_weights import StateBytes


@dataclass(frozen=True)
class RewardModel:
    """What the estimate needs to know of a reward model."""

    parameters: int
    precision: str
    is_offloaded: bool


@dataclass(frozen=True)
class Plan:
    """Everything that decides how much memory a run takes. The search for advice tries changed copies of it."""

    hardware: Hardware
    nodes: int
    processes_per_node: int
    can_add_nodes: bool
    apart: Mapping[str, int]  # the roles that have devices of their own, and their numbers of processes
    strategy: StrategySettings
    optimizer_state: StateBytes | None  # None under AdamW, whose state each strategy shards in its own way
    model: ModelSettings
    policy: Pretrained | None  # None where only rewards run
    requirements: Requirements | None  # None where nothing is trained
    reward_models: Mapping[str, RewardModel]
    generator: GeneratorSettings
    has_episodes: bool
    engines_are_apart: bool
    is_asynchronous: bool  # if so, each engine holds the reward models too
    batch_size: int
    micro_batch_tokens: int | Literal["auto"]
    saves_in_background: bool | Literal["auto"]
    workload: Workload
    images: ImageLoad | None  # None where the rows show the model none
    scale: float = 1.0  # multiplies the models' sizes, to see how smaller ones would do

    @property
    def processes(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.strategy.precision, self.hardware.has_bf16)

    @property
    def capacity(self) -> float:
        """The bytes of device memory that one process has. The processes of a node share a CPU's."""
        return self.hardware.device_bytes / (self.processes_per_node if self.hardware.is_cpu else 1)

    @property
    def shards_weights(self) -> bool:
        return self.strategy.chosen(self.processes).shards_weights

    def size(self, model: Pretrained) -> ModelSize:
        return model.size.scaled_to(self.scale * model.size.parameters)

    def frozen_towers(self, model: Pretrained) -> float:
        """Counts the parameters in the towers of a trained model, unless those are trained too."""
        return 0 if self.model.trains_vision else self.size(model).towers

    def trained_parameters(self, model: Pretrained) -> float:
        """Counts the parameters that get gradients: the adapter's under LoRA, and otherwise all but frozen towers'."""
        size = self.size(model)
        return self.model.lora.rank * size.adapter_per_rank or size.parameters - self.frozen_towers(model)
