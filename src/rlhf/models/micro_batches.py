"""Shares groups out among the ranks as forward passes. Every rank plans the same, so nothing is sent."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from rlhf.models.packing import micro_batches, pack, row_length
from rlhf.protocols import ProgressCallback, Ranks
from rlhf.types import Group, PackedBatch, branches_of

GPU_PASS_TOKENS = 16384


def pass_limits(tokens: int | Literal["auto"], device: torch.device, context_parallel: int) -> tuple[int, int | None]:
    """A pass's `max_tokens` and `fill_tokens`."""
    if tokens != "auto":
        return tokens, None
    if device.type == "cpu":
        return 3072 * context_parallel, 768 * context_parallel
    return GPU_PASS_TOKENS * context_parallel, None


def balanced(costs: Sequence[int], count: int) -> list[list[int]]:
    """Indices in `count` bins of like total cost: the dearest item goes first, each to the emptiest bin."""
    bins: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, place) for place in range(count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        total, place = totals[0]
        heapq.heapreplace(totals, (total + costs[index], place))
        bins[place].append(index)
    return [sorted(indices) for indices in bins]


@dataclass(frozen=True)
class MicroBatch:
    groups: list[Group]
    is_filler: bool  # it only keeps this rank in step with those that have work, and adds nothing
    is_reported: bool  # every result is reported by exactly one rank
    most_branches: int  # in any rank's pass at the same time


@dataclass(frozen=True)
class MicroBatchPlanner:
    """A lane is `context_parallel` neighbouring ranks, which work on the same row."""

    ranks: Ranks
    context_parallel: int
    max_tokens: int
    fill_tokens: int | None = None

    def plan(self, groups: Sequence[Group], may_split: bool = True) -> list[MicroBatch]:
        """This rank's passes. All ranks get equally many, and those that run at the same time are of like length."""
        lanes = self.ranks.size // self.context_parallel
        lane, context_rank = divmod(self.ranks.index, self.context_parallel)
        by_start = sorted(groups, key=lambda group: group.prompt_ids)
        rows = micro_batches(by_start, self.max_tokens, self.fill_tokens, may_split)
        if lanes > 1:
            rows = sorted(self._evened(rows, lanes), key=row_length, reverse=True)
        passes = []
        for turn, start in enumerate(range(0, len(rows), lanes)):
            together = rows[start : start + lanes]
            place = lanes - 1 - lane if turn % 2 else lane  # so that no lane always gets the longest
            is_filler = place >= len(together)
            row = together[-1][:1] if is_filler else together[place]
            most_branches = max(len(branches_of(row)) for row in together)
            passes.append(MicroBatch(row, is_filler, context_rank == 0 and not is_filler, most_branches))
        return passes

    def _evened(self, rows: list[list[Group]], lanes: int) -> list[list[Group]]:
        pieces = [piece for row in rows for piece in row]
        bins = balanced([row_length([piece]) for piece in pieces], math.ceil(len(rows) / lanes) * lanes)
        evened = [[pieces[index] for index in indices] for indices in bins if indices]
        return evened if all(len(row) == 1 or row_length(row) <= self.max_tokens for row in evened) else rows

    def batches(
        self, passes: Sequence[MicroBatch], advance: ProgressCallback
    ) -> Iterator[tuple[MicroBatch, PackedBatch]]:
        for one in passes:
            self.ranks.barrier()
            yield one, replace(pack(one.groups, self.ranks.device), least_sequences=one.most_branches)
            advance(row_length(one.groups))


def tokens_in(passes: Sequence[MicroBatch]) -> int:
    return sum(row_length(one.groups) for one in passes)
