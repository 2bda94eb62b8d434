"""Data parallelism: every rank holds the whole model."""

import torch.distributed as dist
from torch import Tensor

from rlhf.protocols import ModelSpec, Ranks
from rlhf.strategies.base import Footprint
from rlhf.strategies.distributed import DistributedSettings, DistributedStrategy
from rlhf.strategies.learner import TorchLearner
from rlhf.strategies.optimizer import OptimizerSettings


class DDPSettings(DistributedSettings):
    """The settings of `strategy=ddp`."""

    name = "ddp"

    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> "DDPStrategy":
        return DDPStrategy(self, ranks, optimizer)

    def footprint(self, processes: int, compute_bytes: int, can_offload: bool) -> Footprint:
        return super().footprint(processes, compute_bytes, can_offload)._replace(frozen=4 / processes)


class DDPStrategy(DistributedStrategy):
    """Gives every rank a whole copy of the trained model. Frozen models are sharded, as under FSDP."""

    def train(self, spec: ModelSpec) -> "DDPLearner":
        model = self.load_whole(spec, casts_frozen=True)
        return DDPLearner(self.wrap(model), self.optimizer, self.ranks)


class DDPLearner(TorchLearner):
    """Sums the gradients over the ranks once an update.

    torch's DDP wrapper isn't used, because it regroups its buckets after the first step: a resumed run would add in
    another order.
    """

    def _reduce_gradients(self, gradients: list[Tensor]) -> Tensor:
        for sent in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
            sent.wait()
        return super()._reduce_gradients(gradients)
