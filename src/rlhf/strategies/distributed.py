"""What the strategies for several ranks share: context parallelism, and frozen models sharded by FSDP2."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlhf.errors import UserError
from rlhf.protocols import EmptyModel, Model, ModelSpec, Ranks
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.learner import WrappedModel
from rlhf.strategies.mesh import Mesh, SplitWeights, own_index
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.types import ParallelDims, WeightPart


class DistributedSettings(StrategySettings):
    """The settings that `ddp`, `fsdp` and `deepspeed` share."""

    context_parallel: PositiveInt

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(context=self.context_parallel)

    def chosen(self, processes: int) -> StrategySettings:
        expect_divisor("strategy.context_parallel", self.context_parallel, processes)
        return self


def expect_divisor(key: str, size: int, processes: int) -> None:
    """Refuses a setting that doesn't divide the ranks into whole groups."""
    if processes % size:
        raise UserError(
            f"{key}={size} must divide the number of processes, {processes}. Change it or cluster.processes."
        )


class DistributedStrategy:
    """The base of the strategies for several ranks. Each adds its own `train`, and all shard a frozen model alike.

    `weight_dtype` is the type in which gathered weights compute. A frozen model is stored in it as well.
    """

    def __init__(
        self,
        settings: DistributedSettings,
        ranks: Ranks,
        optimizer: OptimizerSettings,
        *,
        offload: bool = False,
        weight_dtype: torch.dtype = torch.float32,
    ) -> None:
        ranks.connect()
        self.ranks = ranks
        self.optimizer = optimizer
        self.compute_dtype = settings.compute_dtype(ranks.device)
        self.weight_dtype = weight_dtype
        self.settings = settings  # which may be tuned until the first model loads
        self._offload = CPUOffloadPolicy(pin_memory=ranks.device.type != "cpu") if offload else OffloadPolicy()

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.ranks, self.settings.dims)

    def wrap(self, model: Model, wrapper: nn.Module | None = None) -> WrappedModel:
        """Returns a model that is called through `wrapper`, if there is one, on this rank's tokens of a row."""
        groups = self.mesh.context_group, self.mesh.tensor.group if self.mesh.tensor else None
        return WrappedModel(model, model if wrapper is None else wrapper, self.ranks.device, *groups)

    def load_whole(self, spec: ModelSpec, casts_frozen: bool) -> Model:
        return spec.load_whole(
            self.ranks, self.compute_dtype, self.settings.dims, is_frozen=False, casts_frozen=casts_frozen
        )

    def build_empty(self, spec: ModelSpec) -> EmptyModel:
        return spec.build_empty(self.ranks, self.compute_dtype, self.settings.dims)

    def freeze(self, spec: ModelSpec) -> WrappedModel:
        empty = self.build_empty(spec)
        empty.model.requires_grad_(False)
        self.shard(empty)
        return self.wrap(empty.model)

    def shard(self, empty: EmptyModel) -> SplitWeights:
        """Shards a model with FSDP2 and fills this rank's shards, a layer at a time."""
        model, splits = empty.model, SplitWeights(empty.model, self.mesh)
        for prefix, part in [*_named(model, model.layers()), ("", model)]:
            own = {name: each for name, each in part.named_parameters(prefix) if not isinstance(each, DTensor)}
            self._shard_part(part, own, splits)
            shards = {name: splits.as_whole(name, model.get_parameter(name).detach()) for name in own}
            empty.fill([WeightPart(name, own_index(shard), shard.to_local()) for name, shard in shards.items()])
        return splits

    def _shard_part(self, part: nn.Module, weights: dict[str, nn.Parameter], splits: SplitWeights) -> None:
        """Gives the weights memory that isn't filled yet, and has FSDP2 keep this rank's share of it."""
        placements: dict[Tensor, Any] = {}
        for name, weight in weights.items():
            dtype = weight.dtype if weight.requires_grad else self.weight_dtype
            unfilled = torch.empty(splits.part_shape(name, weight.shape), dtype=dtype, device=self.ranks.device)
            torch.utils.swap_tensors(weight, nn.Parameter(unfilled, weight.requires_grad))
            placements[weight] = splits.placement(name)
        sharded: Any = fully_shard(
            part,
            mesh=self.mesh.shard,
            reshard_after_forward=True,
            shard_placement_fn=placements.get,
            mp_policy=MixedPrecisionPolicy(self.weight_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=self._offload,
        )
        placements.clear()  # FSDP2 keeps the function, which would keep the whole weights
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
        # Which experts get a gradient differs between ranks.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)


def _named(model: nn.Module, parts: Sequence[nn.Module]) -> list[tuple[str, nn.Module]]:
    names = {module: name for name, module in model.named_modules()}
    return [(names[part], part) for part in parts]
