"""Runs a recurrent or convolutional layer over a packed row, in which sequences fork.

The row is cut into runs at every fork. Each run is computed once, from the state in which the run before it ended, and
the gradient flows back through that state. A place is the index of a token in the row.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import torch
from torch import Tensor

# All that a layer remembers of some sequences. Each tensor has a row for each sequence.
State = dict[tuple[str, int], Tensor]
# A layer, which takes [sequences, tokens, width] and any state to start from, and also returns the state at the end.
Recur = Callable[[Tensor, State | None], tuple[Tensor, State]]

NOWHERE = -1  # the place that a sequence's first token follows
_LEAST_FILL = 0.75  # of the longest run in a padded batch
_FREE_PADDING = 16  # tokens, which cost less than another call


class _Run(NamedTuple):
    """Tokens that continue the state after the place `start`."""

    start: int
    places: list[int]


class _Batch(NamedTuple):
    """Runs that one call computes. If they are padded to `length`, their last states are useless."""

    runs: list[_Run]
    length: int
    keeps_states: bool


class RecurrencePlan:
    """The order in which a row's runs are computed, which all layers share.

    The row's segments have these `lengths`, and each `follows` a place. One beyond the row stands for a state that the
    caller has. The states after the places in `wanted` are handed back.
    """

    def __init__(
        self, lengths: Sequence[int], follows: Sequence[int], device: torch.device, wanted: Set[int] = frozenset()
    ) -> None:
        continued, last = _runs(lengths, follows, wanted)
        self._batches = [*_exact_batches(continued), *_padded_batches(last)]
        inputs, outputs = list[int](), [0] * sum(lengths)
        for batch in self._batches:
            for _, places in batch.runs:
                for index, place in enumerate(places, len(inputs)):
                    outputs[place] = index
                inputs += places + places[-1:] * (batch.length - len(places))
        self._inputs, self._outputs = (torch.tensor(each).to(device, non_blocking=True) for each in (inputs, outputs))

    def apply(self, layer: Recur, row: Tensor, given: Mapping[int, State]) -> tuple[Tensor, dict[int, State]]:
        """Returns the layer's output for a row of [tokens, width], and its states by the places that they follow."""
        states, results = dict(given), []
        parts = row.index_select(0, self._inputs).split([len(each.runs) * each.length for each in self._batches])
        for (runs, length, keeps_states), part in zip(self._batches, parts, strict=True):
            first = None if runs[0].start == NOWHERE else joined([states[run.start] for run in runs])
            result, last = layer(part.unflatten(0, (-1, length)), first)
            results.append(result.flatten(0, 1))
            if keeps_states:
                for run, own in zip(runs, zip(*(each.split(1) for each in last.values()), strict=True), strict=True):
                    states[run.places[-1]] = dict(zip(last, own, strict=True))
        return torch.cat(results).index_select(0, self._outputs), states


def joined(states: Sequence[State]) -> State:
    """Returns the states of several sequences as one, in memory of its own."""
    return {name: torch.cat([state[name] for state in states]) for name in states[0]}


def _runs(lengths: Sequence[int], follows: Sequence[int], wanted: Set[int]) -> tuple[list[_Run], list[_Run]]:
    """Returns the runs whose last states are needed, each after the one that it continues, and then the others."""
    forks, continued, last = {*follows, *wanted}, [], []
    carried: dict[int, _Run] = {}
    for start, length, before in zip(itertools.accumulate(lengths, initial=0), lengths, follows, strict=False):
        ends = sorted({start + length - 1, *(fork for fork in forks if start <= fork < start + length)})
        for end in ends:
            earlier = carried.get(before, _Run(before, []))
            run = _Run(earlier.start, [*earlier.places, *range(start, end + 1)])
            if end not in forks:
                last.append(run)
            elif len(run.places) == 1 and run.start != NOWHERE and end not in wanted:
                # Layers take a lone token for a decoding step, which has no gradient. So it joins each run after it.
                carried[end] = run
            else:
                continued.append(run)
            start, before = end + 1, end
    return continued, last


def _exact_batches(runs: Sequence[_Run]) -> Iterator[_Batch]:
    """Batches runs that are equally long, and have equally many before them."""
    depths, alike = {NOWHERE: -1}, dict[tuple[int, int], list[_Run]]()
    for run in runs:
        depths[run.places[-1]] = depth = depths.get(run.start, 0) + 1
        alike.setdefault((depth, len(run.places)), []).append(run)
    return (_Batch(alike[key], key[1], keeps_states=True) for key in sorted(alike))


def _padded_batches(runs: Sequence[_Run]) -> Iterator[_Batch]:
    """Batches runs of about the same length. Padding at a run's end can't change what comes before it."""
    for is_first in (True, False):
        left = sorted((run for run in runs if (run.start == NOWHERE) == is_first), key=lambda run: -len(run.places))
        while left:
            longest = len(left[0].places)
            count = sum(len(run.places) >= min(_LEAST_FILL * longest, longest - _FREE_PADDING) for run in left)
            yield _Batch(left[:count], max(2, longest), keeps_states=False)
            left = left[count:]
