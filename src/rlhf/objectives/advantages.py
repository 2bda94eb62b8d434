"""The estimators that `algorithm.advantage` names, and the formulas that spread an advantage over tokens.

Each estimator is a plain function from a group's rewards to its advantages. A missing reward takes no part in the
statistics and gets 0. To add one, write it here and enter it in `ADVANTAGES`.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rlhf.shares import Moments
from rlhf.types import Branch

_STD_FLOOR = 1e-4
_VARIANCE_FLOOR = 1e-8


def centred(rewards: Sequence[float | None]) -> list[float]:
    """Subtracts the group's mean, as in Dr. GRPO (arXiv:2503.20783)."""
    present = [reward for reward in rewards if reward is not None]
    # statistics.mean is exact, so equal rewards leave no residue for a tiny deviation to magnify.
    mean = statistics.mean(present) if present else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def standardised(rewards: Sequence[float | None]) -> list[float]:
    """Subtracts the group's mean and divides by its standard deviation, as in GRPO (arXiv:2402.03300)."""
    present = [reward for reward in rewards if reward is not None]
    deviation = statistics.stdev(present) if len(present) > 1 else 0.0
    return [difference / (deviation + _STD_FLOOR) for difference in centred(rewards)]


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """Subtracts from each reward the mean of the others, as in RLOO (arXiv:2402.14740)."""
    count = sum(reward is not None for reward in rewards)
    return [difference * count / max(1, count - 1) for difference in centred(rewards)]


def as_given(rewards: Sequence[float | None]) -> list[float]:
    """Subtracts nothing, which leaves the baseline to a critic or to whitening."""
    return [reward or 0.0 for reward in rewards]


@dataclass(frozen=True)
class AdvantageEstimator:
    """A function from a group's rewards to its advantages, with what it assumes of those rewards."""

    function: Callable[[Sequence[float | None], Sequence[Branch]], list[float]]  # of the rewards and their responses
    compares_responses: bool = True  # so a reward can't be paid before the last token
    includes_kl: bool = False  # a response's KL penalty is taken from its reward first, and not token by token

    @classmethod
    def of_rewards(cls, function: Callable[[Sequence[float | None]], list[float]], **assumptions: bool) -> Self:
        return cls(lambda rewards, _: function(rewards), **assumptions)


ADVANTAGES = {
    "standardised": AdvantageEstimator.of_rewards(standardised),
    "centred": AdvantageEstimator.of_rewards(centred),
    "leave_one_out": AdvantageEstimator.of_rewards(leave_one_out, includes_kl=True),
    "reward": AdvantageEstimator.of_rewards(as_given, compares_responses=False),
}


def is_constant(rewards: Sequence[float | None]) -> bool:
    """Says whether a group's rewards are all equal, so that comparing them teaches nothing."""
    return len(set(rewards) - {None}) < 2


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Returns each token's generalised advantage estimate (Schulman et al. 2015, arXiv:1506.02438).

    With values of 0 and a lambda of 1, that is the reward still to come.
    """
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    errors_from_the_end = (rewards + gamma * next_values - values).flip(0)
    if (decay := gamma * gae_lambda) == 1:
        return errors_from_the_end.cumsum(0).flip(0)
    discounted = itertools.accumulate(errors_from_the_end.tolist(), lambda later, error: error + decay * later)
    return rewards.new_tensor(list(discounted)).flip(0)


def whitened(advantages: Tensor, step: Moments) -> Tensor:
    """Scales advantages so that the step's have mean 0 and variance 1, as in PPO and REINFORCE++ (arXiv:2501.03262)."""
    return (advantages - step.mean) / math.sqrt(step.sample_variance + _VARIANCE_FLOOR)
