"""Losses that move a policy towards preferred responses, from the log-probs of whole responses."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.objectives.reductions import EveryBranch, EveryPair, by_response, wins
from rlhf.protocols import Scorer
from rlhf.types import PackedBatch, Sum, branches_of

PairLossName = Literal["dpo", "ipo", "rcdpo", "rpo", "rebel", "kto_pair", "simpo", "orpo"]

# Keys of `Branch.numbers`: the reference's summed log-probs, and what KTO measures a response against.
REFERENCE, POINT = "reference", "point"
# A policy that equals its reference still differs from it by rounding, which must not decide an accuracy.
_TIE = 1e-4


def _totals(policy: Scorer, batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """Each response's log-prob and length. Their differences are small, so they are summed in fp64."""
    parts = by_response(policy(batch, 1.0).logprobs.double(), batch)
    return torch.stack([part.sum() for part in parts]), batch.tensor([len(part) for part in parts])


def _reference(batch: PackedBatch) -> Tensor:
    return batch.tensor([branch.numbers[REFERENCE] for branch in branches_of(batch.groups)])


def _points(batch: PackedBatch) -> Tensor:
    return batch.tensor([branch.numbers.get(POINT, 0.0) for branch in branches_of(batch.groups)])


def kto_loss(ratios: Tensor, points: Tensor, is_good: Tensor, beta: float) -> Tensor:
    return torch.sigmoid(beta * (ratios - points) * (1 - 2 * is_good))


@dataclass(frozen=True)
class PairLoss:
    name: PairLossName
    beta: float
    label_smoothing: float = 0.0
    gamma: float = 0.0

    @property
    def has_reference(self) -> bool:
        return self.name not in ("simpo", "orpo")

    @property
    def needs_rewards(self) -> bool:
        return self.name in ("rcdpo", "rpo", "rebel")

    def __call__(self, ratios: Tensor, rewards: Tensor, points: Tensor) -> Tensor:
        """Each is [pairs, 2], with the chosen first. Without a reference, `ratios` are the mean log-probs."""
        if self.name == "kto_pair":
            return kto_loss(ratios, points, ratios.new_tensor([1, 0]), self.beta).mean(1)
        if self.name == "orpo":
            log_odds = ratios - (-ratios.clamp(max=-1e-12).expm1()).log()
            return -self.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        gap, lead = ratios[:, 0] - ratios[:, 1], rewards[:, 0] - rewards[:, 1]
        if self.name == "ipo":
            return (gap - 1 / (2 * self.beta)).square()
        if self.name == "rebel":
            return (self.beta * gap - lead).square()
        preferred = lead.sigmoid() if self.needs_rewards else torch.full_like(gap, 1 - self.label_smoothing)
        losses = F.binary_cross_entropy_with_logits(self.beta * gap - self.gamma, preferred, reduction="none")
        if self.name == "rpo":
            return losses - F.binary_cross_entropy_with_logits(lead, preferred, reduction="none")
        return losses


@dataclass(frozen=True)
class PairPreference(EveryPair):
    loss: PairLoss
    average: bool
    sft_coef: float

    def __call__(self, policy: Scorer, batch: PackedBatch) -> dict[str, Sum]:
        logprobs, lengths = _totals(policy, batch)
        ratios = logprobs - _reference(batch) if self.loss.has_reference else logprobs
        ratios = (ratios / lengths if self.average else ratios).view(-1, 2)
        rewards = batch.tensor([branch.reward or 0.0 for branch in branches_of(batch.groups)]).view(-1, 2)
        chosen_loss = -(logprobs / lengths)[::2].sum()
        loss = self.loss(ratios, rewards, _points(batch).view(-1, 2)).sum() + self.sft_coef * chosen_loss
        chosen, rejected = self.loss.beta * ratios.T
        sums = {
            "loss": loss,
            "accuracy": wins(ratios[:, 0] - ratios[:, 1], _TIE),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
            "chosen_loss": chosen_loss,
        }
        return {name: Sum(value, "pairs") for name, value in sums.items()}


@dataclass(frozen=True)
class UnpairedPreference(EveryBranch):
    beta: float
    desirable_weight: float
    undesirable_weight: float

    def __call__(self, policy: Scorer, batch: PackedBatch) -> dict[str, Sum]:
        ratios, points = _totals(policy, batch)[0] - _reference(batch), _points(batch)
        is_good = batch.tensor([branch.labels[0] for branch in branches_of(batch.groups)])
        weights = is_good * self.desirable_weight + (1 - is_good) * self.undesirable_weight
        return {
            "loss": Sum((weights * kto_loss(ratios, points, is_good, self.beta)).sum(), "responses"),
            "accuracy": Sum(wins((ratios - points) * (2 * is_good - 1), _TIE), "responses"),
        }
