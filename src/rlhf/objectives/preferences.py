"""Losses that move a policy towards preferred responses, from the log-probs of whole responses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.objectives.pair_losses import PairLoss, PairOptions, PairScores, kto
from rlhf.objectives.reductions import BaseObjective, PairObjective, by_response, count_wins
from rlhf.protocols import ParallelModel
from rlhf.types import PackedBatch, Sum, branches_of

# Keys of `Branch.numbers`: the reference's summed log-probs, and what KTO measures a response against.
REFERENCE_LOGPROB, KTO_REFERENCE_POINT = "reference", "point"
# A policy that equals its reference still differs from it by rounding, which must not decide an accuracy.
_TIE = 1e-4


def _sequence_logprobs(policy: ParallelModel, batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """Returns each response's summed log-prob and its length. The sums are in fp64, as their differences are small."""
    parts = by_response(policy(batch, 1.0).logprobs.double(), batch)
    return torch.stack([part.sum() for part in parts]), batch.tensor([len(part) for part in parts])


def _reference_logprobs(batch: PackedBatch) -> Tensor:
    return batch.tensor([branch.numbers[REFERENCE_LOGPROB] for branch in branches_of(batch.groups)])


def _reference_points(batch: PackedBatch) -> Tensor:
    return batch.tensor([branch.numbers.get(KTO_REFERENCE_POINT, 0.0) for branch in branches_of(batch.groups)])


@dataclass(frozen=True)
class PairPreference(PairObjective):
    """The objective of DPO and its kin: one of `PAIR_LOSSES`, plus `sft_coef` times the chosen response's SFT loss.

    With `average`, log-probs are divided by the response's length.
    """

    loss: PairLoss
    options: PairOptions
    average: bool
    sft_coef: float

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        logprobs, lengths = _sequence_logprobs(policy, batch)
        ratios = logprobs - _reference_logprobs(batch) if self.loss.needs_reference else logprobs
        ratios = (ratios / lengths if self.average else ratios).view(-1, 2)
        rewards = batch.tensor([branch.reward or 0.0 for branch in branches_of(batch.groups)]).view(-1, 2)
        chosen_loss = -(logprobs / lengths)[::2].sum()
        pairs = PairScores(ratios, rewards, _reference_points(batch).view(-1, 2))
        loss = self.loss.function(pairs, self.options).sum() + self.sft_coef * chosen_loss
        chosen, rejected = self.options.beta * ratios.T
        sums = {
            "loss": loss,
            "accuracy": count_wins(pairs.margin, _TIE),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
            "chosen_loss": chosen_loss,
        }
        return {name: Sum(value, "pairs") for name, value in sums.items()}


@dataclass(frozen=True)
class UnpairedPreference(BaseObjective):
    """The objective of KTO (arXiv:2402.01306), on single responses that are labelled desirable or undesirable."""

    beta: float
    desirable_weight: float
    undesirable_weight: float

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        ratios, points = _sequence_logprobs(policy, batch)[0] - _reference_logprobs(batch), _reference_points(batch)
        is_desirable = batch.tensor([branch.labels[0] for branch in branches_of(batch.groups)])
        weights = is_desirable * self.desirable_weight + (1 - is_desirable) * self.undesirable_weight
        return {
            "loss": Sum((weights * kto(ratios, points, is_desirable, self.beta)).sum(), "responses"),
            "accuracy": Sum(count_wins((ratios - points) * (2 * is_desirable - 1), _TIE), "responses"),
        }
