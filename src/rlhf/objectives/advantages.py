"""The formulas of advantages. In a group, a missing reward takes no part in the statistics and gets 0."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

_STD_FLOOR = 1e-4
_VARIANCE_FLOOR = 1e-8


def centred(rewards: Sequence[float | None]) -> list[float]:
    present = [reward for reward in rewards if reward is not None]
    # statistics.mean is exact, so equal rewards leave no residue for a tiny deviation to magnify.
    mean = statistics.mean(present) if present else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def standardised(rewards: Sequence[float | None]) -> list[float]:
    present = [reward for reward in rewards if reward is not None]
    deviation = statistics.stdev(present) if len(present) > 1 else 0.0
    return [difference / (deviation + _STD_FLOOR) for difference in centred(rewards)]


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """Each reward less the mean of the others."""
    count = sum(reward is not None for reward in rewards)
    return [difference * count / max(1, count - 1) for difference in centred(rewards)]


def as_given(rewards: Sequence[float | None]) -> list[float]:
    return [reward or 0.0 for reward in rewards]


BASELINES = {"standardised": standardised, "centred": centred, "leave_one_out": leave_one_out, "reward": as_given}


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, gae_lambda: float) -> list[float]:
    """The advantage of each token of a response. With values of 0 and a lambda of 1, it is the reward still to come."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * gae_lambda * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def whitened(advantages: Tensor) -> Tensor:
    if not len(advantages) or advantages.min() == advantages.max():
        return torch.zeros_like(advantages)
    return (advantages - advantages.mean()) / (advantages.var() + _VARIANCE_FLOOR).sqrt()
