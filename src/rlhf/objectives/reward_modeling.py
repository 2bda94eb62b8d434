"""Losses of a model that gives a number for a text, or for each of its steps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.objectives.reductions import BaseObjective, PairObjective, by_response, count_wins
from rlhf.protocols import ParallelModel
from rlhf.types import PackedBatch, Sum, branches_of


def bradley_terry(chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
    """Returns the negative log-likelihood that the chosen response wins, by the Bradley-Terry model."""
    return -F.logsigmoid(chosen - rejected - margins)


def eurus(chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
    """Also pushes chosen scores above 0 and rejected ones below it, as in Eurus (arXiv:2404.02078)."""
    return bradley_terry(chosen, rejected, margins) - F.logsigmoid(chosen) - F.logsigmoid(-rejected)


@dataclass(frozen=True)
class RankingLoss:
    """A loss on the scores of pairs, and whether it takes margins from the settings and the data."""

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    takes_margin: bool = False


RANKING_LOSSES = {
    "bradley_terry": RankingLoss(bradley_terry, takes_margin=True),
    "log_exp": RankingLoss(bradley_terry),  # OpenRLHF's log(1 + exp(-D)) is the same loss, without a margin
    "eurus": RankingLoss(eurus),
}


@dataclass(frozen=True)
class PairwiseRanking(PairObjective):
    """The objective of a reward model. `centre_coef` weights a penalty that keeps a pair's scores centred on 0."""

    loss: RankingLoss
    margin: float = 0.0
    centre_coef: float = 0.0

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        chosen, rejected = policy(batch, 1.0).values.view(-1, 2).T
        margins = batch.tensor([group.branches[0].numbers.get("margin", self.margin) for group in batch.groups])
        losses = self.loss.function(chosen, rejected, margins) + self.centre_coef * (chosen + rejected).square()
        sums = {
            "loss": losses.sum(),
            "accuracy": count_wins(chosen - rejected),
            "chosen_score": chosen.sum(),
            "rejected_score": rejected.sum(),
        }
        return {name: Sum(value, "pairs") for name, value in sums.items()}


@dataclass(frozen=True)
class BinaryClassification(BaseObjective):
    """Binary cross-entropy, the mean over all labels. It equals that over two logits whose difference is the score."""

    finds_mistakes: bool = False

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, 1.0).values
        labels = batch.tensor([label for branch in branches_of(batch.groups) for label in branch.labels]).float()
        sums = {
            "loss": Sum(F.binary_cross_entropy_with_logits(scores, labels, reduction="sum"), "tokens"),
            "accuracy": Sum(count_wins(torch.where(labels >= 0.5, scores, -scores)), "tokens"),
        }
        if self.finds_mistakes:
            solutions = zip(by_response(scores >= 0, batch), by_response(labels >= 0.5, batch), strict=True)
            found = [predicted.cumprod(0).sum() == labelled.cumprod(0).sum() for predicted, labelled in solutions]
            sums["first_mistake_accuracy"] = Sum(torch.stack(found).sum(), "responses")
        return sums
