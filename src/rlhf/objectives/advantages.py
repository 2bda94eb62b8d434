"""Advantages within one group. A missing reward takes no part in the statistics and gets an advantage of 0."""

import statistics
from collections.abc import Sequence

_STD_FLOOR = 1e-4


def centred(rewards: Sequence[float | None]) -> list[float]:
    present = [reward for reward in rewards if reward is not None]
    # statistics.mean is exact, so equal rewards leave no residue for a tiny deviation to magnify.
    mean = statistics.mean(present) if present else 0.0
    return [0.0 if reward is None else reward - mean for reward in rewards]


def standardised(rewards: Sequence[float | None]) -> list[float]:
    present = [reward for reward in rewards if reward is not None]
    deviation = statistics.stdev(present) if len(present) > 1 else 0.0
    return [difference / (deviation + _STD_FLOOR) for difference in centred(rewards)]
