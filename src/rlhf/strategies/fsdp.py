"""FSDP2: weights, gradients and optimizer state are sharded."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch.distributed as dist
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlhf.protocols import Model, ModelSpec, Ranks
from rlhf.strategies.base import Footprint, StrategySettings
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy, expect_divisor
from rlhf.strategies.learner import MetaModel, TorchLearner
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.single import SingleSettings


class FSDPSettings(DistributedSettings):
    name = "fsdp"

    shard_size: PositiveInt | None
    offload: bool

    @property
    def shards_weights(self) -> bool:
        return True

    def chosen(self, processes: int) -> StrategySettings:
        expect_divisor("strategy.shard_size", self.shard_size or processes, processes)
        return super().chosen(processes)

    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> "FSDPStrategy":
        dtype = self.compute_dtype(ranks.device)
        return FSDPStrategy(
            self, ranks, optimizer, shard_size=self.shard_size, offload=self.offload, weight_dtype=dtype
        )

    def footprint(self, processes: int, compute_bytes: int, can_offload: bool) -> Footprint:
        share = 0 if self.offload and can_offload else 1 / (self.shard_size or processes)
        return Footprint(4 * share, 4 * share, 8 * share, compute_bytes * share, compute_bytes * share, compute_bytes)


class AutoSettings(FSDPSettings):
    def chosen(self, processes: int) -> StrategySettings:
        fsdp = super().chosen(processes)
        return fsdp if processes > 1 or self.offload else SingleSettings(precision=self.precision)


class FSDPStrategy(DistributedStrategy):
    def train(self, spec: ModelSpec) -> "FSDPLearner":
        return FSDPLearner(spec.load_once(self.ranks, self.compute_dtype), self)


class FSDPLearner(TorchLearner):
    def __init__(self, model: Model, strategy: FSDPStrategy) -> None:
        self._hollow = MetaModel(model)
        strategy.shard(model)
        super().__init__(strategy.place(model), strategy.optimizer)
        self._shards = dict(model.named_parameters())
        self._shard_group = strategy.mesh.get_group("near")
        self._weight_dtype = strategy.weight_dtype

    def _finish_gradient(self, gradients: list[Tensor]) -> Tensor:
        squared = nn.utils.get_total_norm(gradients).double().square().to(self.device)
        dist.all_reduce(squared, group=self._shard_group)
        return squared.sqrt()

    def _whole(self, name: str) -> Tensor:
        shard = self._shards[name].detach().to(self.device, self._weight_dtype)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()

    def replica(self) -> AbstractContextManager[Model]:
        return self._hollow.filled(self._whole, self.device)

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        return self._placed.model, self._whole
