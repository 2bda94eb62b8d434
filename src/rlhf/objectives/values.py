"""The critic's loss, which regresses each token's value to its return."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.objectives.reductions import BaseObjective, Reduction
from rlhf.protocols import ParallelModel
from rlhf.types import PackedBatch, Sum


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> tuple[Tensor, Tensor]:
    """Returns PPO's clipped squared error for each token, and whether the clip decided it."""
    clipped_values = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    unclipped, clipped = (values - returns).square(), (clipped_values - returns).square()
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped) / 2, is_clipped


@dataclass(frozen=True)
class ValueRegression(BaseObjective):
    """The objective of a critic. Tokens whose response got no reward are left out."""

    clip: float | None
    reduction: Reduction

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        return self.sums(policy(batch, 1.0).values, batch)

    def sums(self, values: Tensor, batch: PackedBatch) -> dict[str, Sum]:
        """Returns the loss and metrics for values that are already computed, as those of a head on the policy are."""
        losses, is_clipped = value_loss(values, batch.per_token("old_values"), batch.per_token("returns"), self.clip)
        is_scored = batch.per_token("is_scored")
        return {
            "loss": self.reduction(losses * is_scored, batch),
            "clip_fraction": Sum((is_clipped * is_scored).sum(), "tokens"),
        }
