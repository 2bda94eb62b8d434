"""Training on one device."""

from dataclasses import dataclass

import torch

from rlhf.errors import UserError
from rlhf.protocols import ModelSpec, Ranks
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.learner import TorchLearner, WrappedModel, cast_frozen_linears
from rlhf.strategies.optimizer import OptimizerSettings


class SingleSettings(StrategySettings):
    """The settings of `strategy=single`."""

    name = "single"

    def default_processes(self, gpus: int) -> int:
        return 1

    def chosen(self, processes: int) -> StrategySettings:
        if processes > 1:
            raise UserError(f"strategy=single runs one process, not {processes}. Choose ddp, fsdp or deepspeed.")
        return self

    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> "SingleStrategy":
        return SingleStrategy(ranks.device, self.compute_dtype(ranks.device), optimizer)


@dataclass(frozen=True)
class SingleStrategy:
    """Keeps every model whole on one device, and needs no process group."""

    device: torch.device
    compute_dtype: torch.dtype
    optimizer: OptimizerSettings

    def train(self, spec: ModelSpec) -> TorchLearner:
        model = cast_frozen_linears(spec.load(self.device, self.compute_dtype), self.compute_dtype)
        return TorchLearner(WrappedModel(model, model, self.device), self.optimizer)

    def freeze(self, spec: ModelSpec) -> WrappedModel:
        model = cast_frozen_linears(
            spec.load(self.device, self.compute_dtype).requires_grad_(False), self.compute_dtype
        )
        return WrappedModel(model, model, self.device)
