"""Losses of a model that gives a number for a text, or for each of its steps."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.objectives.reductions import EveryBranch, EveryPair, by_response, wins
from rlhf.protocols import Scorer
from rlhf.types import PackedBatch, Sum, branches_of

RankingName = Literal["bradley_terry", "log_exp", "eurus"]


@dataclass(frozen=True)
class Ranking(EveryPair):
    """log(1 + exp(-D)) is the Bradley-Terry loss, so `log_exp` differs only in having no margin."""

    name: RankingName
    margin: float = 0.0
    centre_coef: float = 0.0

    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        losses = -F.logsigmoid(chosen - rejected - margins) + self.centre_coef * (chosen + rejected).square()
        return losses - F.logsigmoid(chosen) - F.logsigmoid(-rejected) if self.name == "eurus" else losses

    def __call__(self, policy: Scorer, batch: PackedBatch) -> dict[str, Sum]:
        chosen, rejected = policy(batch, 1.0).values.view(-1, 2).T
        margins = batch.tensor([group.branches[0].numbers.get("margin", self.margin) for group in batch.groups])
        sums = {
            "loss": self.losses(chosen, rejected, margins).sum(),
            "accuracy": wins(chosen - rejected),
            "chosen_score": chosen.sum(),
            "rejected_score": rejected.sum(),
        }
        return {name: Sum(value, "pairs") for name, value in sums.items()}


@dataclass(frozen=True)
class Labelling(EveryBranch):
    """Binary cross-entropy, the mean over all labels. It equals that over two logits whose difference is the score."""

    finds_mistakes: bool = False

    def __call__(self, policy: Scorer, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, 1.0).values
        labels = batch.tensor([label for branch in branches_of(batch.groups) for label in branch.labels]).float()
        sums = {
            "loss": Sum(F.binary_cross_entropy_with_logits(scores, labels, reduction="sum"), "tokens"),
            "accuracy": Sum(wins(torch.where(labels >= 0.5, scores, -scores)), "tokens"),
        }
        if self.finds_mistakes:
            solutions = zip(by_response(scores >= 0, batch), by_response(labels >= 0.5, batch), strict=True)
            found = [own.cumprod(0).sum() == given.cumprod(0).sum() for own, given in solutions]
            sums["first_mistake_accuracy"] = Sum(torch.stack(found).sum(), "responses")
        return sums
