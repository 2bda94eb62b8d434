"""The critic's loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.objectives.reductions import BaseObjective, Reduction
from rlhf.protocols import ParallelModel
from rlhf.types import PackedBatch, Sum


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """The loss of each token, and whether the clip decided it."""
    held = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    free, clipped = (values - returns).square(), (held - returns).square()
    is_clipped = clipped > free
    return torch.where(is_clipped, clipped, free) / 2, is_clipped


@dataclass(frozen=True)
class ValueRegression(BaseObjective):
    clip: float | None
    reduction: Reduction

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        return self.sums(policy(batch, 1.0).values, batch)

    def sums(self, values: Tensor, batch: PackedBatch) -> dict[str, Sum]:
        losses, is_clipped = value_loss(values, batch.per_token("old_values"), batch.per_token("returns"), self.clip)
        is_scored = batch.per_token("is_scored")
        return {
            "loss": self.reduction(losses * is_scored, batch),
            "clip_fraction": Sum((is_clipped * is_scored).sum(), "tokens"),
        }
