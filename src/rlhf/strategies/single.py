"""Training on one device."""

from dataclasses import dataclass

import torch

from rlhf.errors import UserError
from rlhf.protocols import ModelSpec, Ranks
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.learner import TorchLearner, WrappedModel
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.types import ParallelDims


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
        return SingleStrategy(ranks, self.compute_dtype(ranks.device), optimizer)


@dataclass(frozen=True)
class SingleStrategy:
    """Keeps every model whole on one device, and needs no process group."""

    ranks: Ranks
    compute_dtype: torch.dtype
    optimizer: OptimizerSettings

    def train(self, spec: ModelSpec) -> TorchLearner:
        return TorchLearner(self._load(spec, is_frozen=False), self.optimizer)

    def freeze(self, spec: ModelSpec) -> WrappedModel:
        return self._load(spec, is_frozen=True)

    def _load(self, spec: ModelSpec, is_frozen: bool) -> WrappedModel:
        model = spec.load_whole(self.ranks, self.compute_dtype, ParallelDims(), is_frozen=is_frozen, casts_frozen=True)
        return WrappedModel(model, model, self.ranks.device)
