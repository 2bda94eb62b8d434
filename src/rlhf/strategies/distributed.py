"""What the strategies for several ranks share: context parallelism, and frozen models sharded by FSDP2."""

from typing import Any

import torch
import torch.distributed as dist
from pydantic import PositiveInt
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlhf.errors import UserError
from rlhf.protocols import Model, ModelSpec, Ranks
from rlhf.strategies.base import StrategySettings
from rlhf.strategies.learner import WrappedModel
from rlhf.strategies.optimizer import OptimizerSettings


class DistributedSettings(StrategySettings):
    """The settings that `ddp`, `fsdp` and `deepspeed` share."""

    context_parallel: PositiveInt

    @property
    def ranks_per_sequence(self) -> int:
        return self.context_parallel

    def chosen(self, processes: int) -> StrategySettings:
        expect_divisor("strategy.context_parallel", self.context_parallel, processes)
        return self


def expect_divisor(key: str, size: int, processes: int) -> None:
    """Refuses a setting that doesn't divide the ranks into whole groups."""
    if processes % size:
        raise UserError(
            f"{key}={size} must divide the number of processes, {processes}. Change it or cluster.processes."
        )


def device_mesh(ranks: Ranks, inner_size: int) -> DeviceMesh:
    """Arranges the ranks in a mesh whose last dimension, `inner`, groups `inner_size` consecutive ranks."""
    if inner_size == ranks.size:
        return init_device_mesh(ranks.device.type, (inner_size,), mesh_dim_names=("inner",))
    return init_device_mesh(
        ranks.device.type, (ranks.size // inner_size, inner_size), mesh_dim_names=("outer", "inner")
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
        shard_size: int | None = None,
        offload: bool = False,
        weight_dtype: torch.dtype = torch.float32,
    ) -> None:
        ranks.connect()
        self.ranks = ranks
        self.optimizer = optimizer
        self.compute_dtype = settings.compute_dtype(ranks.device)
        self.weight_dtype = weight_dtype
        self.mesh = device_mesh(ranks, shard_size or ranks.size)
        self._offload = CPUOffloadPolicy(pin_memory=ranks.device.type != "cpu") if offload else OffloadPolicy()
        shared = settings.context_parallel
        self._sequence_group = device_mesh(ranks, shared).get_group("inner") if shared > 1 else None

    def wrap(self, model: Model, wrapper: nn.Module | None = None) -> WrappedModel:
        """Returns a model that is called through `wrapper`, if there is one, and with context parallelism."""
        return WrappedModel(model, model if wrapper is None else wrapper, self.ranks.device, self._sequence_group)

    def load_unsharded(self, spec: ModelSpec) -> Model:
        return self.ranks.each(lambda: spec.load(self.ranks.device, self.compute_dtype))

    def freeze(self, spec: ModelSpec) -> WrappedModel:
        model = spec.load_once(self.ranks, self.compute_dtype).requires_grad_(False)
        self.shard(model)
        return self.wrap(model)

    def shard(self, model: Model) -> None:
        """Shards the first rank's weights with FSDP2, a layer at a time, so that no device ever holds them all."""
        precision = MixedPrecisionPolicy(self.weight_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for part in [*model.layers(), model]:
            for weight in part.parameters():
                if not isinstance(weight, DTensor):
                    self._broadcast(weight)
            sharded: Any = fully_shard(
                part, mesh=self.mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=self._offload
            )
            sharded.set_gradient_divide_factor(1)
            sharded.set_force_sum_reduction_for_comms(True)
            # Which experts get a gradient differs between ranks.
            sharded.set_reduce_scatter_unused_params(True, recurse=False)

    def _broadcast(self, weight: nn.Parameter) -> None:
        """Replaces a weight, in place, with the first rank's copy of it on this rank's device."""
        dtype = weight.dtype if weight.requires_grad else self.weight_dtype
        full = torch.empty(weight.shape, dtype=dtype, device=self.ranks.device)
        if not weight.is_meta:
            full.copy_(weight.detach())
        dist.broadcast(full, src=0)
        torch.utils.swap_tensors(weight, nn.Parameter(full, weight.requires_grad))
