"""Works with a sequence that is shared out among the ranks, such as a step's prompts or groups.

Each rank holds one consecutive share, so the whole sequence is rank 0's share, then rank 1's, and so on. Whatever is
computed from the whole is computed in that order, and therefore doesn't depend on the number of ranks.

All ranks must call these functions together, except for `share_range`, `share_index` and `own_share`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rlhf.protocols import Ranks
from rlhf.types import T

Number = TypeVar("Number", int, float)


def share_range(total: int, index: int, count: int) -> range:
    """Returns the positions of share number `index`, when `total` items are cut into `count` even shares."""
    return range(math.ceil(total * index / count), math.ceil(total * (index + 1) / count))


def share_index(position: int, total: int, count: int) -> int:
    """Returns the number of the share that holds a position. It is the inverse of `share_range`."""
    return position * count // total


def own_share(ranks: Ranks, items: Sequence[T]) -> list[T]:
    """Returns this rank's even share of a sequence that every rank can read. The other items aren't touched."""
    return [items[position] for position in share_range(len(items), ranks.index, ranks.size)]


def locate(ranks: Ranks, own_count: int) -> tuple[int, int]:
    """Returns the position at which this rank's share starts, and the length of the whole sequence."""
    counts = ranks.gather(lambda: own_count)
    return sum(counts[: ranks.index]), sum(counts)


def gather_all(ranks: Ranks, own: Sequence[T]) -> list[T]:
    """Gives every rank the whole sequence. It is meant for small items, such as rewards and lengths."""
    return list(itertools.chain.from_iterable(ranks.gather(lambda: own)))


def gather_on_first(ranks: Ranks, own: Sequence[T], limit: int | None = None) -> list[T]:
    """Gives the first rank the sequence's first `limit` items, or all of them. The other ranks get none."""
    start, total = locate(ranks, len(own))
    wanted = max(0, (total if limit is None else limit) - start)
    return list(itertools.chain.from_iterable(ranks.exchange({0: own[:wanted]}).values()))


def redistribute(ranks: Ranks, items: Mapping[int, T], total: int) -> list[T]:
    """Evens the shares out, and returns this rank's. `items` are those that it holds now, by their positions.

    An item that is on the wrong rank goes straight to the right one, and the others stay where they are.
    """
    outgoing: dict[int, dict[int, T]] = defaultdict(dict)
    for position, item in items.items():
        outgoing[share_index(position, total, ranks.size)][position] = item
    held = {position: item for part in ranks.exchange(outgoing).values() for position, item in part.items()}
    return [held[position] for position in sorted(held)]


def even_out(ranks: Ranks, own: Sequence[T]) -> list[T]:
    """Makes the shares even without changing the order, and returns this rank's."""
    start, total = locate(ranks, len(own))
    return redistribute(ranks, dict(enumerate(own, start)), total)


def sum_over_ranks(ranks: Ranks, own: Mapping[str, Number]) -> dict[str, Number]:
    """Adds up the ranks' numbers by name. A name that a rank lacks counts as 0 there."""
    totals: dict[str, Number] = {}
    for theirs in ranks.gather(lambda: own):
        totals |= {name: totals.get(name, 0) + number for name, number in theirs.items()}
    return totals


@dataclass(frozen=True)
class Moments:
    """The size, mean and population variance of a set of numbers. Equal numbers have a variance of exactly 0."""

    count: int
    mean: float
    variance: float

    @property
    def sample_variance(self) -> float:
        """The variance with Bessel's correction, as `torch.var` gives it."""
        return self.variance * self.count / max(1, self.count - 1)


@np.errstate(invalid="ignore")  # a number that isn't finite shows in the result
def moments(ranks: Ranks, own: Sequence[Tensor]) -> Moments:
    """Measures the numbers in all ranks' tensors together. Only a summary of each tensor is sent."""
    summaries = gather_all(ranks, [_summary(values.double().numpy()) for values in own])
    if not summaries:
        return Moments(0, 0.0, 0.0)
    counts, means, variances, lowest, highest = np.array(summaries).T
    count = int(counts.sum())
    if lowest.min() == highest.max():
        return Moments(count, float(lowest[0]), 0.0)
    mean = np.average(means, weights=counts)
    variance = np.average(variances + np.square(means - mean), weights=counts)
    return Moments(count, float(mean), float(variance))


def _summary(values: NDArray[np.float64]) -> tuple[int, float, float, float, float]:
    return len(values), float(values.mean()), float(values.var()), float(values.min()), float(values.max())
