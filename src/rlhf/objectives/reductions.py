"""From the losses of tokens to a sum that the update divides by a count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rlhf.types import Branch, PackedBatch, Sum, branches_of

ReductionName = Literal["tokens", "responses", "sum", "constant"]


def by_response(per_token: Tensor, batch: PackedBatch) -> Sequence[Tensor]:
    return torch.split(per_token, [len(branch.targets) for branch in branches_of(batch.groups)])


def wins(differences: Tensor, tie: float = 0.0) -> Tensor:
    """How many are above 0. One within `tie` of it counts as a half."""
    return (differences.sign() * (differences.abs() > tie) + 1).sum() / 2


class EveryBranch:
    """The usual parts of an objective."""

    @property
    def unit(self) -> Literal["response", "group"]:
        return "response"

    def computed(self, branches: Sequence[Branch]) -> list[Branch]:
        return list(branches)

    def counts(self, branches: Sequence[Branch], computed: Sequence[Branch]) -> dict[str, int]:
        return {
            "responses": len(branches),
            "pairs": len(branches) // 2,
            "tokens": sum(len(branch.targets) for branch in branches),
            "computed tokens": sum(len(branch.targets) for branch in computed),
        }


class EveryPair(EveryBranch):
    """For groups of a chosen and a rejected branch."""

    @property
    def unit(self) -> Literal["response", "group"]:
        return "group"


@dataclass(frozen=True)
class Reduction:
    name: ReductionName = "tokens"
    longest_response: int = 1

    def __call__(self, losses: Tensor, batch: PackedBatch) -> Sum:
        if self.name == "responses":
            return Sum(torch.stack([each.mean() for each in by_response(losses, batch)]).sum(), "responses")
        if self.name == "constant":
            return Sum(losses.sum() / self.longest_response, "responses")
        return Sum(losses.sum(), "tokens" if self.name == "tokens" else "responses")
