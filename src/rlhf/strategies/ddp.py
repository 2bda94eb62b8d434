"""Data parallelism: every rank holds the whole model and optimizer."""

import torch.distributed as dist
from torch import Tensor

from rlhf.protocols import ModelSpec, Ranks
from rlhf.strategies.base import Footprint
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy
from rlhf.strategies.learner import TorchLearner, cast_frozen_linears
from rlhf.strategies.optimizer import OptimizerSettings


class DDPSettings(DistributedSettings):
    name = "ddp"

    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> "DDPStrategy":
        return DDPStrategy(self, ranks, optimizer)

    def footprint(self, processes: int, compute_bytes: int, can_offload: bool) -> Footprint:
        return super().footprint(processes, compute_bytes, can_offload)._replace(frozen=4 / processes)


class DDPStrategy(DistributedStrategy):
    def train(self, spec: ModelSpec) -> "DDPLearner":
        return DDPLearner(self.place(cast_frozen_linears(self.load_whole(spec), self.compute_dtype)), self.optimizer)


class DDPLearner(TorchLearner):
    """Not torch's wrapper, which regroups its buckets after a first step: a resumed run would add in another order."""

    def _finish_gradient(self, gradients: list[Tensor]) -> Tensor:
        for sent in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
            sent.wait()
        return super()._finish_gradient(gradients)
