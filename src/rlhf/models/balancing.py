"""Decides which data-parallel rank computes which pieces of a step, and in which of its micro-batches.

It knows the pieces only by their lengths, which all ranks have, so all arrive at the same schedule. The ranks compute
their micro-batches in turns and wait for each other in each, so a turn takes as long as its longest row.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Row = list[int]  # the numbers of the pieces in one micro-batch
Schedule = list[list[Row]]  # each rank's rows, longest first

_TOLERATED_IMBALANCE = 0.01  # as a fraction of the greatest load. Evening out less isn't worth the traffic
_TOLERATED_DELAY = 0.02  # as a fraction of the time, for the schedule that moves few pieces


def rebalance(costs: Sequence[int], bins: Sequence[int], count: int) -> list[int]:
    """Evens out the total cost of `count` bins with few moves. `bins` says where each item is, as does the result.

    Again and again the fullest bin gives the emptiest the item that brings the two closest. If every item is too big
    for that, they swap two.
    """
    cost, places = np.array(costs, dtype=np.int64), np.array(bins, dtype=np.int64)
    while True:
        loads = np.bincount(places, cost, count)
        full, empty = loads.argmax(), loads.argmin()
        if (gap := loads[full] - loads[empty]) <= _TOLERATED_IMBALANCE * loads[full]:
            break
        offered, returned = np.flatnonzero(places == full), np.flatnonzero(places == empty)
        after_a_move = abs(gap - 2 * cost[offered])
        if after_a_move.min() < gap:
            places[offered[after_a_move.argmin()]] = empty
            continue
        after_a_swap = abs(gap - 2 * np.subtract.outer(cost[offered], cost[returned]))
        if not (after_a_swap < gap).any():
            break
        given, taken = np.unravel_index(after_a_swap.argmin(), after_a_swap.shape)
        places[offered[given]], places[returned[taken]] = empty, full
    return list(map(int, places))


@dataclass(frozen=True)
class Scheduler:
    """Schedules pieces that have these `lengths` after the `prefix` tokens with which all of them start.

    A row is filled up to `usual_tokens`, and only a single piece may make it longer than `max_tokens`.
    """

    lengths: Sequence[int]
    prefix: int
    usual_tokens: int
    max_tokens: int

    def schedule(self, homes: Sequence[int], ranks: int) -> Schedule:
        """Leaves most pieces on the rank that `homes` gives, unless dealing all of them out anew is clearly faster.

        That is so where a few long pieces should run in the same turn.
        """
        places = rebalance(self.lengths, homes, ranks)
        shares = [[piece for piece, place in enumerate(places) if place == rank] for rank in range(ranks)]
        turns = max(len(self._filled_rows(share)) for share in shares)
        near_home = [self._even_rows(share, turns) for share in shares]

        pieces = range(len(self.lengths))
        rows = self._even_rows(pieces, math.ceil(len(self._filled_rows(pieces)) / ranks) * ranks)
        dealt_anew = [rows[rank::ranks] for rank in range(ranks)]
        is_slower = self._duration(near_home) > (1 + _TOLERATED_DELAY) * self._duration(dealt_anew)
        return dealt_anew if is_slower else near_home

    def _length(self, row: Row) -> int:
        return self.prefix + sum(self.lengths[piece] for piece in row)

    def _duration(self, schedule: Schedule) -> int:
        return sum(max(map(self._length, turn)) for turn in itertools.zip_longest(*schedule, fillvalue=Row()))

    def _filled_rows(self, pieces: Sequence[int]) -> list[Row]:
        """Fills one row after another with the pieces, in their order."""
        rows: list[Row] = []
        room = -1
        for piece in pieces:
            if self.lengths[piece] > room:
                rows.append([])
                room = self.usual_tokens - self.prefix
            rows[-1].append(piece)
            room -= self.lengths[piece]
        return rows

    def _even_rows(self, pieces: Sequence[int], count: int) -> list[Row]:
        """Spreads the pieces over up to `count` rows, by giving the longest that is left to the shortest row.

        If that makes a row too long, the rows are filled one after another instead.
        """
        rows: list[Row] = [[] for _ in range(count)]
        loads = [(0, number) for number in range(count)]
        for piece in sorted(pieces, key=lambda piece: -self.lengths[piece]):
            load, number = loads[0]
            heapq.heapreplace(loads, (load + self.lengths[piece], number))
            rows[number].append(piece)
        if any(len(row) > 1 and self._length(row) > self.max_tokens for row in rows):
            rows = self._filled_rows(pieces)
        return sorted(filter(None, rows), key=self._length, reverse=True)
