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
    context_parallel: PositiveInt

    @property
    def ranks_per_sequence(self) -> int:
        return self.context_parallel

    def chosen(self, processes: int) -> StrategySettings:
        expect_divisor("strategy.context_parallel", self.context_parallel, processes)
        return self


def expect_divisor(key: str, size: int, processes: int) -> None:
    if processes % size:
        raise UserError(
            f"{key}={size} must divide the number of processes, {processes}. Change it or cluster.processes."
        )


def mesh_of(ranks: Ranks, neighbours: int) -> DeviceMesh:
    """Its last dimension, `near`, joins so many consecutive ranks."""
    if neighbours == ranks.size:
        return init_device_mesh(ranks.device.type, (neighbours,), mesh_dim_names=("near",))
    return init_device_mesh(ranks.device.type, (ranks.size // neighbours, neighbours), mesh_dim_names=("far", "near"))


class DistributedStrategy:
    """`weight_dtype` is the type in which gathered weights compute. A frozen model is stored in it as well."""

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
        self.mesh = mesh_of(ranks, shard_size or ranks.size)
        self._offload = CPUOffloadPolicy(pin_memory=ranks.device.type != "cpu") if offload else OffloadPolicy()
        shared = settings.context_parallel
        self._sequence_group = mesh_of(ranks, shared).get_group("near") if shared > 1 else None

    def place(self, model: Model, wrapper: nn.Module | None = None) -> WrappedModel:
        return WrappedModel(model, model if wrapper is None else wrapper, self.ranks.device, self._sequence_group)

    def load_whole(self, spec: ModelSpec) -> Model:
        return self.ranks.each(lambda: spec.load(self.ranks.device, self.compute_dtype))

    def freeze(self, spec: ModelSpec) -> WrappedModel:
        model = spec.load_once(self.ranks, self.compute_dtype).requires_grad_(False)
        self.shard(model)
        return self.place(model)

    def shard(self, model: Model) -> None:
        """Spreads the first rank's weights a layer at a time, so that no device ever holds them all."""
        precision = MixedPrecisionPolicy(self.weight_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for part in [*model.layers(), model]:
            for weight in part.parameters():
                if not isinstance(weight, DTensor):
                    self._receive(weight)
            sharded: Any = fully_shard(
                part, mesh=self.mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=self._offload
            )
            sharded.set_gradient_divide_factor(1)
            sharded.set_force_sum_reduction_for_comms(True)
            # Which experts get a gradient differs between ranks.
            sharded.set_reduce_scatter_unused_params(True, recurse=False)

    def _receive(self, weight: nn.Parameter) -> None:
        dtype = weight.dtype if weight.requires_grad else self.weight_dtype
        whole = torch.empty(weight.shape, dtype=dtype, device=self.ranks.device)
        if not weight.is_meta:
            whole.copy_(weight.detach())
        dist.broadcast(whole, src=0)
        torch.utils.swap_tensors(weight, nn.Parameter(whole, weight.requires_grad))
