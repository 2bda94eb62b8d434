"""Turns the ranks' shares of the groups into micro-batches, so that all ranks have about the same work to do.

The ranks tell each other only the lengths of their groups. A rank with too many tokens then lends some of its groups to
a rank with too few, and each packs what it has. Which rank computes a response never changes the gradient.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from rlhf.models.packing import fill_rows, pack, row_length, split_groups
from rlhf.protocols import Objective, ProgressCallback, Ranks
from rlhf.shares import locate
from rlhf.types import Branch, Group, PackedBatch, branches_of

GPU_PASS_TOKENS = 16384
_TOLERATED_IMBALANCE = 0.01  # as a share of the greatest load. Evening out less isn't worth the traffic


def pass_limits(tokens: int | Literal["auto"], device: torch.device, context_parallel: int) -> tuple[int, int | None]:
    """Returns a planner's `max_tokens` and `fill_tokens` for a value of `train.micro_batch_tokens`."""
    if tokens != "auto":
        return tokens, None
    if device.type == "cpu":
        return 3072 * context_parallel, 768 * context_parallel
    return GPU_PASS_TOKENS * context_parallel, None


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


class Origin(NamedTuple):
    """Where a branch of a micro-batch comes from: its owner, and its position among the branches planned there."""

    rank: int
    position: int


@dataclass(frozen=True)
class MicroBatch:
    """The groups that one rank computes in one forward pass."""

    groups: list[Group]
    origins: list[Origin]  # one for each branch
    is_filler: bool  # it only keeps this rank in step with those that have work, and its results are thrown away
    is_reported: bool  # of the ranks that compute the same row, only one reports the results
    most_branches: int  # in any rank's micro-batch at the same time


@dataclass(frozen=True)
class MicroBatchPlanner:
    """Plans micro-batches of at most `max_tokens`. All ranks call its methods together.

    Under context parallelism, `context_parallel` neighbouring ranks compute the same row, and count as one
    data-parallel rank. `fill_tokens` is explained at `fill_rows`.
    """

    ranks: Ranks
    context_parallel: int
    max_tokens: int
    fill_tokens: int | None = None

    def plan(self, groups: Sequence[Group], may_split: bool = True) -> list[MicroBatch]:
        """Takes this rank's groups and returns its micro-batches. Every rank gets equally many.

        With `may_split`, a group that is too long for one micro-batch is spread over several.
        """
        pieces = split_groups(groups, self.max_tokens, self.fill_tokens) if may_split else list(groups)
        pieces, origins, is_idle = self._share_out(pieces)
        rows = fill_rows(sorted(pieces, key=lambda piece: piece.prompt_ids), self.max_tokens, self.fill_tokens)
        count = max(self.ranks.gather(lambda: len(rows)))
        if self.ranks.size > self.context_parallel:
            # Sharded ranks wait for each other in every layer, so rows that run at the same time should be alike.
            rows = sorted(self._spread(rows, count), key=row_length, reverse=True)
        real_rows = 0 if is_idle else len(rows)
        rows += [rows[-1][:1] for _ in range(count - len(rows))]
        branch_counts = self.ranks.gather(lambda: [len(branches_of(row)) for row in rows])
        is_reporter = self.ranks.index % self.context_parallel == 0
        return [
            MicroBatch(
                groups=row,
                origins=[origins[branch] for branch in branches_of(row)],
                is_filler=number >= real_rows,
                is_reported=is_reporter and number < real_rows,
                most_branches=max(counts[number] for counts in branch_counts),
            )
            for number, row in enumerate(rows)
        ]

    def batches(
        self, micro_batches: Sequence[MicroBatch], advance: ProgressCallback
    ) -> Iterator[tuple[MicroBatch, PackedBatch]]:
        """Packs each micro-batch when its turn comes. The progress that it reports adds up to 1."""
        for micro_batch in micro_batches:
            self.ranks.barrier()
            batch = pack(micro_batch.groups, self.ranks.device)
            yield micro_batch, replace(batch, least_sequences=micro_batch.most_branches)
            advance(1 / len(micro_batches))

    def _share_out(self, pieces: list[Group]) -> tuple[list[Group], dict[Branch, Origin], bool]:
        """Lends pieces to other ranks and borrows theirs. Returns what this rank computes, and where that came from.

        A rank that is left without work borrows the shortest piece for its fillers, and the last value says so.
        """
        rank, width = self.ranks.index, self.context_parallel
        lengths = self.ranks.gather(lambda: [row_length([piece]) for piece in pieces])
        costs = [length for theirs in lengths for length in theirs]
        homes = [owner // width for owner, theirs in enumerate(lengths) for _ in theirs]
        takers = [[taker] for taker in rebalance(costs, homes, self.ranks.size // width)]
        idle = set(range(self.ranks.size // width)).difference(*takers)
        if costs:
            takers[costs.index(min(costs))] += idle

        outgoing: dict[int, list[tuple[int, Group]]] = defaultdict(list)
        position = 0
        for piece, its_takers in zip(pieces, takers[sum(map(len, lengths[:rank])) :], strict=False):
            for receiver in (taker * width + offset for taker in its_takers for offset in range(width)):
                outgoing[receiver].append((position, piece if receiver == rank else without_records(piece)))
            position += len(piece.branches)

        held, origins = list[Group](), dict[Branch, Origin]()
        for owner, received in self.ranks.exchange(outgoing).items():
            for first, piece in received:
                held.append(piece)
                origins |= {branch: Origin(owner, number) for number, branch in enumerate(piece.branches, first)}
        return held, origins, rank // width in idle

    def _spread(self, rows: list[list[Group]], count: int) -> list[list[Group]]:
        """Spreads the rows' pieces evenly over `count` rows, unless that would make one too long."""
        if not rows:
            return rows
        pieces = [piece for row in rows for piece in row]
        now = [number for number, row in enumerate(rows) for _ in row]
        spread: dict[int, list[Group]] = defaultdict(list)
        for piece, number in zip(pieces, rebalance([row_length([each]) for each in pieces], now, count), strict=True):
            spread[number].append(piece)
        fits = all(len(row) == 1 or row_length(row) <= self.max_tokens for row in spread.values())
        return list(spread.values()) if fits else rows


def branches_to_compute(objective: Objective, ranks: Ranks, branches: Sequence[Branch]) -> list[Branch]:
    """Returns those of this rank's branches that the objective needs a forward pass for.

    If it needs none in the whole step, the step's first is computed anyway, to go on measuring the sampler's gap.
    """
    needed = objective.computed(branches)
    if any(ranks.gather(lambda: bool(needed))):
        return needed
    start, _ = locate(ranks, len(branches))
    return [] if start else list(branches[:1])


def without_records(group: Group) -> Group:
    """Copies a group for another process, leaving out the texts that are only for the logs."""
    branches = list(map(copy.copy, group.branches))
    for branch in branches:
        branch.record = {}
    return Group(group.prompt_ids, branches)
