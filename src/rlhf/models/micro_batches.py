"""Turns the ranks' shares of the groups into micro-batches, so that all ranks have about the same work to do.

A group that is too long for one micro-batch is first split into pieces. The ranks tell each other the pieces' lengths,
lend each other pieces as `balancing.py` decides, and pack what they then have. Which rank computes a response never
changes the gradient.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from rlhf.models.balancing import Scheduler
from rlhf.models.packing import fill_rows, pack, row_length, row_limit, shared_prefix, split_groups
from rlhf.out_of_memory import Fallbacks
from rlhf.protocols import Objective, Ranks
from rlhf.shares import gather_all, locate
from rlhf.types import Branch, Group, PackedBatch, branches_of

GPU_PASS_TOKENS = 16384


def pass_limits(tokens: int | Literal["auto"], device: torch.device, context_parallel: int) -> tuple[int, int | None]:
    """Returns a planner's `max_tokens` and `fill_tokens` for a value of `train.micro_batch_tokens`."""
    if tokens != "auto":
        return tokens, None
    if device.type == "cpu":
        return 3072 * context_parallel, 768 * context_parallel
    return GPU_PASS_TOKENS * context_parallel, None


class Origin(NamedTuple):
    """Where a branch of a micro-batch comes from: its owner, and its position among the branches planned there."""

    rank: int
    position: int


class _Row(NamedTuple):
    groups: list[Group]
    is_filler: bool


@dataclass(frozen=True)
class MicroBatch:
    """The groups that one rank computes in one forward pass."""

    groups: list[Group]
    origins: list[Origin]  # one for each branch
    is_filler: bool  # it only keeps this rank in step with those that have work, and its results are thrown away
    is_reported: bool  # of the ranks that compute the same row, only one reports the results
    most_sequences: int  # in any rank's micro-batch at the same time
    may_split: bool  # whether a group's responses could have been put in different micro-batches

    def packed(self, device: torch.device) -> PackedBatch:
        return replace(pack(self.groups, device), least_sequences=self.most_sequences)


@dataclass
class MicroBatchPlanner:
    """Plans micro-batches of at most `max_tokens`. All ranks call its methods together.

    Under context parallelism, `context_parallel` neighbouring ranks compute the same row, and count as one
    data-parallel rank. `fill_tokens` is explained at `fill_rows`. `fallbacks` is where to note that passes had to
    become smaller, if the run can start again.
    """

    ranks: Ranks
    context_parallel: int
    max_tokens: int
    fill_tokens: int | None = None
    fallbacks: Fallbacks | None = None

    def limit(self, tokens: int) -> None:
        """Makes later micro-batches no longer than this."""
        self.max_tokens = min(self.max_tokens, tokens)
        self.fill_tokens = self.fill_tokens and min(self.fill_tokens, tokens)

    def plan(self, groups: Sequence[Group], may_split: bool = True) -> list[MicroBatch]:
        """Takes this rank's groups and returns its micro-batches. Every rank gets equally many.

        With `may_split`, a group that is too long for one micro-batch is spread over several.
        """
        pieces = split_groups(groups, self.max_tokens, self.fill_tokens) if may_split else list(groups)
        is_alone = self.ranks.size == self.context_parallel
        rows, origins = self._fill_rows(pieces) if is_alone else self._balanced_rows(pieces)
        sequence_counts = self.ranks.gather(lambda: [_count_sequences(row) for row, _ in rows])
        return [
            MicroBatch(
                groups=row,
                origins=[origins[branch] for branch in branches_of(row)],
                is_filler=is_filler,
                is_reported=self.ranks.index % self.context_parallel == 0 and not is_filler,
                most_sequences=max(counts[turn] for counts in sequence_counts),
                may_split=may_split,
            )
            for turn, (row, is_filler) in enumerate(rows)
        ]

    def _fill_rows(self, pieces: list[Group]) -> tuple[list[_Row], dict[Branch, Origin]]:
        """Plans for a single data-parallel rank, which computes every piece."""
        held, origins = self._lend(pieces, lambda _: [0])
        rows = fill_rows(_by_prompt(held.values()), self.max_tokens, self.fill_tokens)
        return [_Row(row, is_filler=False) for row in rows], origins

    def _balanced_rows(self, pieces: list[Group]) -> tuple[list[_Row], dict[Branch, Origin]]:
        """Plans for several data-parallel ranks. One that has no row in a turn repeats the step's shortest piece."""
        width, prefix = self.context_parallel, self._common_prefix(pieces)
        by_owner = self.ranks.gather(lambda: [row_length([piece]) - prefix for piece in pieces])
        if not (lengths := [length for theirs in by_owner for length in theirs]):
            return [], {}
        homes = [owner // width for owner, theirs in enumerate(by_owner) for _ in theirs]
        usual_tokens = row_limit(self.max_tokens, self.fill_tokens or self.max_tokens, prefix)
        schedule = Scheduler(lengths, prefix, usual_tokens, self.max_tokens).schedule(homes, self.ranks.size // width)
        turns, shortest = max(map(len, schedule)), lengths.index(min(lengths))

        takers = {piece: {rank} for rank, rows in enumerate(schedule) for row in rows for piece in row}
        takers[shortest] |= {rank for rank, rows in enumerate(schedule) if len(rows) < turns}
        held, origins = self._lend(pieces, takers.__getitem__)
        own = [_Row(_by_prompt(held[piece] for piece in row), False) for row in schedule[self.ranks.index // width]]
        return own + [_Row([held[shortest]], is_filler=True) for _ in range(turns - len(own))], origins

    def _common_prefix(self, pieces: list[Group]) -> int:
        """Returns how many tokens all ranks' prompts start with alike. Only the step's first prompt is sent round."""
        start, _ = locate(self.ranks, len(pieces))
        first = gather_all(self.ranks, [Group(piece.prompt_ids, []) for piece in pieces[:1] if start == 0])
        own = [min(shared_prefix(first[0], piece) for piece in pieces)] if pieces else []
        return min(gather_all(self.ranks, own), default=0)

    def _lend(
        self, pieces: list[Group], takers: Callable[[int], Iterable[int]]
    ) -> tuple[dict[int, Group], dict[Branch, Origin]]:
        """Sends each piece to the data-parallel ranks that `takers` gives for its number in the step.

        Returns the pieces that this rank is to compute, by their numbers, and where each of their branches came from.
        """
        width, (start, _) = self.context_parallel, locate(self.ranks, len(pieces))
        outgoing: dict[int, list[tuple[int, int, Group]]] = defaultdict(list)
        position = 0
        for number, piece in enumerate(pieces, start):
            for receiver in (taker * width + offset for taker in takers(number) for offset in range(width)):
                sent = piece if receiver == self.ranks.index else without_records(piece)
                outgoing[receiver].append((number, position, sent))
            position += len(piece.branches)

        held, origins = dict[int, Group](), dict[Branch, Origin]()
        for owner, received in self.ranks.exchange(outgoing).items():
            for number, first, piece in received:
                held[number] = piece
                origins |= {branch: Origin(owner, index) for index, branch in enumerate(piece.branches, first)}
        return held, origins


def _count_sequences(groups: Sequence[Group]) -> int:
    return sum(len(branch.sequences) or 1 for branch in branches_of(groups))


def _by_prompt(pieces: Iterable[Group]) -> list[Group]:
    """Sorts pieces so that those whose prompts start alike are neighbours, and that start is computed once."""
    return sorted(pieces, key=lambda piece: piece.prompt_ids)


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
