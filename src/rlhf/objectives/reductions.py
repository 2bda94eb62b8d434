"""The reductions that `algorithm.reduction` names, and the base classes of objectives.

A reduction turns the losses of a micro-batch's tokens into a sum, and names the count by which the update divides it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from rlhf.types import Branch, PackedBatch, Sum


def by_response(per_token: Tensor, batch: PackedBatch) -> Sequence[Tensor]:
    """Splits a tensor with a number for each of a micro-batch's trained tokens into one for each response."""
    return torch.split(per_token, batch.response_lengths)


def response_means(per_token: Tensor, lengths: Sequence[int]) -> Tensor:
    """Gives every token the mean over its response."""
    return torch.cat([each.mean().expand_as(each) for each in torch.split(per_token, list(lengths))])


def count_wins(differences: Tensor, tie: float = 0.0) -> Tensor:
    """Counts the differences that are above 0. One within `tie` of 0 counts as a half."""
    return (differences.sign() * (differences.abs() > tie) + 1).sum() / 2


class BaseObjective:
    """The defaults of an `Objective`: every branch is computed, and a group may be split between micro-batches."""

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


class PairObjective(BaseObjective):
    """An objective on pairs of a chosen and a rejected branch, which must share a micro-batch."""

    @property
    def unit(self) -> Literal["response", "group"]:
        return "group"


def token_mean(losses: Tensor, batch: PackedBatch, max_new_tokens: int) -> Sum:
    """Weights all tokens of the update alike, as in DAPO (arXiv:2503.14476)."""
    return Sum(losses.sum(), "tokens")


def response_mean(losses: Tensor, batch: PackedBatch, max_new_tokens: int) -> Sum:
    """Weights all responses alike, whatever their length, as in the GRPO paper (arXiv:2402.03300)."""
    return Sum(torch.stack([each.mean() for each in by_response(losses, batch)]).sum(), "responses")


def response_sum(losses: Tensor, batch: PackedBatch, max_new_tokens: int) -> Sum:
    """Takes a whole response as one action, whose loss is the sum of its tokens', as in RLOO (arXiv:2402.14740)."""
    return Sum(losses.sum(), "responses")


def constant_divisor(losses: Tensor, batch: PackedBatch, max_new_tokens: int) -> Sum:
    """Divides each response's sum by the longest allowed length, as in Dr. GRPO (arXiv:2503.20783)."""
    return Sum(losses.sum() / max_new_tokens, "responses")


REDUCTIONS: dict[str, Callable[[Tensor, PackedBatch, int], Sum]] = {
    "tokens": token_mean,
    "responses": response_mean,
    "sum": response_sum,
    "constant": constant_divisor,
}


@dataclass(frozen=True)
class Reduction:
    """The function that `algorithm.reduction` names, for a run with this `generator.max_new_tokens`."""

    function: Callable[[Tensor, PackedBatch, int], Sum] = token_mean
    max_new_tokens: int = 1

    def __call__(self, losses: Tensor, batch: PackedBatch) -> Sum:
        return self.function(losses, batch, self.max_new_tokens)
