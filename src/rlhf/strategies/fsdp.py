"""Fully sharded data parallelism with torch's FSDP2: weights, gradients and optimizer state are all sharded."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch.distributed as dist
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from rlhf.protocols import Model, ModelSpec, Ranks
from rlhf.strategies.base import Footprint, StrategySettings
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy, expect_divisor
from rlhf.strategies.learner import MetaModel, TorchLearner
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.single import SingleSettings


class FSDPSettings(DistributedSettings):
    """The settings of `strategy=fsdp`."""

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
    """The settings of `strategy=auto`, which is `single` on one process without offloading, and otherwise `fsdp`."""

    def chosen(self, processes: int) -> StrategySettings:
        fsdp = super().chosen(processes)
        return fsdp if processes > 1 or self.offload else SingleSettings(precision=self.precision)


class FSDPStrategy(DistributedStrategy):
    """Shards the trained model as well as the frozen ones."""

    def train(self, spec: ModelSpec) -> "FSDPLearner":
        return FSDPLearner(spec.load_once(self.ranks, self.compute_dtype), self)


class FSDPLearner(TorchLearner):
    """Trains a sharded model. Under AdamW, each rank updates only its own shards."""

    def __init__(self, model: Model, strategy: FSDPStrategy) -> None:
        self._meta_model = MetaModel(model)
        strategy.shard(model)
        super().__init__(strategy.wrap(model), strategy.optimizer, strategy.ranks)
        self._shards = dict(model.named_parameters())
        self._shard_group = strategy.mesh.get_group("inner")
        self._weight_dtype = strategy.weight_dtype

    def _reduce_gradients(self, gradients: list[Tensor]) -> Tensor:
        """Returns the whole gradient's norm. FSDP has already summed the gradients during backward."""
        squared = nn.utils.get_total_norm(gradients).double().square().to(self.device)
        dist.all_reduce(squared, group=self._shard_group)
        return squared.sqrt()

    def _full_tensor(self, name: str) -> Tensor:
        return _gathered(self._shards[name].detach().to(self.device, self._weight_dtype))

    def whole_weight(self, name: str) -> Tensor:
        return _gathered(super().whole_weight(name).to(self.device))

    def whole_gradient(self, name: str) -> Tensor:
        return _gathered(super().whole_gradient(name).to(self.device))

    def set_whole_weight(self, name: str, whole: Tensor) -> None:
        shard = self._weights[name].detach()
        assert isinstance(shard, DTensor)
        own = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
        shard.to_local().copy_(own.to_local())

    def replica(self) -> AbstractContextManager[Model]:
        return self._meta_model.materialized(self._full_tensor, self.device)

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        return self._wrapped.model, self._full_tensor


def _gathered(shard: Tensor) -> Tensor:
    assert isinstance(shard, DTensor)
    return shard.full_tensor()
