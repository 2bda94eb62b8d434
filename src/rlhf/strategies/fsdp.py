"""Fully sharded data parallelism with torch's FSDP2: weights, gradients and optimizer state are all sharded."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
import torch.distributed as dist
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlhf.errors import UserError
from rlhf.protocols import EmptyModel, Model, ModelSpec, Ranks
from rlhf.strategies.base import Footprint, StrategySettings
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy, expect_divisor
from rlhf.strategies.learner import MetaModel, TorchLearner
from rlhf.strategies.mesh import own_index
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.single import SingleSettings
from rlhf.types import ParallelDims


class FSDPSettings(DistributedSettings):
    """The settings of `strategy=fsdp`."""

    name = "fsdp"

    shard_size: PositiveInt | None
    offload: bool
    tensor_parallel: PositiveInt = 1
    expert_parallel: PositiveInt = 1
    sync_gradients: Literal["auto", "pass", "update"] = "auto"

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.shard_size, self.context_parallel, self.tensor_parallel, self.expert_parallel)

    @property
    def shards_weights(self) -> bool:
        return True

    def chosen(self, processes: int) -> StrategySettings:
        expect_divisor("strategy.shard_size", self.shard_size or processes, processes)
        for key in ("tensor_parallel", "expert_parallel"):
            expect_divisor(f"strategy.{key}", size := getattr(self, key), processes)
            if (self.shard_size or processes) % size:
                raise UserError(f"strategy.{key}={size} must divide strategy.shard_size={self.shard_size}. Change one.")
        chosen = super().chosen(processes)
        expect_divisor("strategy.context_parallel * strategy.tensor_parallel", self.ranks_per_sequence, processes)
        return chosen

    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> "FSDPStrategy":
        return FSDPStrategy(self, ranks, optimizer, offload=self.offload, weight_dtype=self.compute_dtype(ranks.device))

    def footprint(self, processes: int, compute_bytes: int, can_offload: bool) -> Footprint:
        share = 0 if self.offload and can_offload else 1 / (self.shard_size or processes)
        stored, unreduced = compute_bytes * share, 4 if self.sync_gradients == "update" else 0
        return Footprint(4 * share, 4 * share, 8 * share, stored, stored, compute_bytes, unreduced, dims=self.dims)


class AutoSettings(FSDPSettings):
    """The settings of `strategy=auto`, which is `single` on one process without offloading, and otherwise `fsdp`."""

    def chosen(self, processes: int) -> StrategySettings:
        fsdp = super().chosen(processes)
        return fsdp if processes > 1 or self.offload else SingleSettings(precision=self.precision)


class FSDPStrategy(DistributedStrategy):
    """Shards the trained model as well as the frozen ones."""

    def train(self, spec: ModelSpec) -> "FSDPLearner":
        return FSDPLearner(self.build_empty(spec), self)


class FSDPLearner(TorchLearner):
    """Trains a sharded model. Under AdamW, each rank updates only its own shards."""

    def __init__(self, empty: EmptyModel, strategy: FSDPStrategy) -> None:
        self._meta_model = MetaModel(empty.model)
        self._splits = strategy.shard(empty)
        self._shards = dict(empty.model.named_parameters())
        self._mesh, self._weight_dtype = strategy.mesh, strategy.weight_dtype
        super().__init__(strategy.wrap(empty.model), strategy.optimizer, strategy.ranks)
        self._is_first_pass = True
        # The parts that keep their whole gradient until an update's last pass.
        self._deferring: list[Any] = []
        if isinstance(strategy.settings, FSDPSettings) and strategy.settings.sync_gradients == "update":
            parts = [empty.model, *empty.model.layers()]
            self._deferring = [part for part in parts if any(weight.requires_grad for weight in part.parameters())]
        for part in self._deferring if self._weight_dtype != torch.float32 else ():
            part.register_forward_pre_hook(self._start_gradients)

    def _start_gradients(self, part: nn.Module, _: object) -> None:
        """Gives even an unused weight a gradient in the first pass. FSDP keeps those in fp32, and can't mix types."""
        for weight in part.parameters() if self._is_first_pass and torch.is_grad_enabled() else ():
            if weight.requires_grad and weight.grad is None and not isinstance(weight, DTensor):
                weight.grad = torch.zeros_like(weight)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        for part in self._deferring:
            part.set_requires_gradient_sync(is_last, recurse=False)
        super().backward(loss, is_last)
        self._is_first_pass = is_last

    def _reduce_gradients(self, gradients: list[Tensor]) -> Tensor:
        """Sums the gradients over the replicas, and returns their norm. FSDP has summed them within each replica."""
        for gradient in gradients if self._mesh.replica_group is not None else ():
            dist.all_reduce(summed := gradient.to(self.device), group=self._mesh.replica_group)
            gradient.copy_(summed)
        squared = nn.utils.get_total_norm(gradients).double().square().to(self.device)
        dist.all_reduce(squared, group=self._mesh.shard.get_group())
        return squared.sqrt()

    def _gathered(self, name: str, shard: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._splits.as_whole(name, shard.detach().to(self.device, dtype)).full_tensor()

    def _full_tensor(self, name: str) -> Tensor:
        return self._gathered(name, self._shards[name], self._weight_dtype)

    def whole_shape(self, name: str) -> torch.Size:
        return self._splits.as_whole(name, self._shards[name]).shape

    def whole_weight(self, name: str) -> Tensor:
        return self._gathered(name, super().whole_weight(name))

    def whole_gradient(self, name: str) -> Tensor:
        return self._gathered(name, super().whole_gradient(name))

    def set_whole_weight(self, name: str, whole: Tensor) -> None:
        shard = self._splits.as_whole(name, self._weights[name].detach())
        shard.to_local().copy_(whole[own_index(shard)])

    def weights(self) -> dict[str, Tensor]:
        return self._as_whole(super().weights())

    def _optimizer_state(self) -> dict[str, Tensor]:
        return self._as_whole(super()._optimizer_state())

    def _as_whole(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Describes the shards as those of whole tensors, so that a checkpoint is the same under every layout."""
        return {
            key: self._splits.as_whole(key.partition("/")[2], tensor) if isinstance(tensor, DTensor) else tensor
            for key, tensor in state.items()
        }

    def replica(self) -> AbstractContextManager[Model]:
        return self._meta_model.materialized(self._full_tensor, self.device)

    def parts(self) -> tuple[Model, Callable[[str], Tensor]]:
        return self._wrapped.model, self._full_tensor
