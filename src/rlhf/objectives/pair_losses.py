"""The losses that `algorithm.loss` names for DPO and its kin, on a chosen and a rejected response.

Each is a plain function that gives every pair a loss. To add one, write it here and enter it in `PAIR_LOSSES`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PairScores(NamedTuple):
    """What is known of a micro-batch's pairs. Each tensor is [pairs, 2], with the chosen response first."""

    log_ratios: Tensor  # the policy's log-prob less the reference's; without a reference, the mean log-prob
    rewards: Tensor  # as the data gives them
    reference_points: Tensor  # what KTO measures each response against

    @property
    def margin(self) -> Tensor:
        """How far the policy prefers the chosen response."""
        return self.log_ratios[:, 0] - self.log_ratios[:, 1]

    @property
    def reward_margin(self) -> Tensor:
        """How far the data prefers the chosen response."""
        return self.rewards[:, 0] - self.rewards[:, 1]


@dataclass(frozen=True)
class PairOptions:
    """The values of the `algorithm` keys with these names."""

    beta: float
    label_smoothing: float = 0.0
    gamma: float = 0.0


def dpo(pairs: PairScores, options: PairOptions) -> Tensor:
    """Returns the loss of DPO (arXiv:2305.18290). On mean log-probs it is that of SimPO (arXiv:2405.14734)."""
    logits = options.beta * pairs.margin - options.gamma
    return _cross_entropy(logits, torch.full_like(logits, 1 - options.label_smoothing))


def ipo(pairs: PairScores, options: PairOptions) -> Tensor:
    """Regresses the margin to a constant, as in IPO (arXiv:2310.12036)."""
    return (pairs.margin - 1 / (2 * options.beta)).square()


def rcdpo(pairs: PairScores, options: PairOptions) -> Tensor:
    """Returns DPO's loss with the preference that the rewards imply as a soft label, as in Compose-RL."""
    return _cross_entropy(options.beta * pairs.margin, pairs.reward_margin.sigmoid())


def rpo(pairs: PairScores, options: PairOptions) -> Tensor:
    """Returns the KL from the rewards' preference to the policy's, as in Nemotron-4's RPO (arXiv:2406.11704)."""
    return rcdpo(pairs, options) - _cross_entropy(pairs.reward_margin, pairs.reward_margin.sigmoid())


def rebel(pairs: PairScores, options: PairOptions) -> Tensor:
    """Regresses the margin to that of the rewards, as in REBEL (arXiv:2404.16767)."""
    return (options.beta * pairs.margin - pairs.reward_margin).square()


def kto_pair(pairs: PairScores, options: PairOptions) -> Tensor:
    """Returns the mean of KTO's losses, with the chosen response as desirable and the rejected as undesirable."""
    return kto(pairs.log_ratios, pairs.reference_points, pairs.log_ratios.new_tensor([1, 0]), options.beta).mean(1)


def orpo(pairs: PairScores, options: PairOptions) -> Tensor:
    """Returns the odds-ratio term of ORPO (arXiv:2403.07691). Its other term is that of `algorithm.sft_coef`."""
    log_odds = pairs.log_ratios - (-pairs.log_ratios.clamp(max=-1e-12).expm1()).log()
    return -options.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])


@dataclass(frozen=True)
class PairLoss:
    """A loss with the inputs that it reads, so that a run prepares those and refuses settings that would go unused."""

    function: Callable[[PairScores, PairOptions], Tensor]
    needs_reference: bool = True
    needs_rewards: bool = False
    needs_reference_points: bool = False
    options: tuple[str, ...] = ()  # those of PairOptions that it reads, besides beta


PAIR_LOSSES = {
    "dpo": PairLoss(dpo, options=("label_smoothing", "gamma")),
    "ipo": PairLoss(ipo),
    "rcdpo": PairLoss(rcdpo, needs_rewards=True),
    "rpo": PairLoss(rpo, needs_rewards=True),
    "rebel": PairLoss(rebel, needs_rewards=True),
    "kto_pair": PairLoss(kto_pair, needs_reference_points=True),
    "simpo": PairLoss(dpo, needs_reference=False, options=("label_smoothing", "gamma")),
    "orpo": PairLoss(orpo, needs_reference=False),
}


def kto(log_ratios: Tensor, reference_points: Tensor, is_desirable: Tensor, beta: float) -> Tensor:
    """Returns the loss of KTO (arXiv:2402.01306) for each response, which needs no partner."""
    return torch.sigmoid(beta * (log_ratios - reference_points) * (1 - 2 * is_desirable))


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
