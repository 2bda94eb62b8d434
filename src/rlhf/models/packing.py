"""Lays groups out as flat rows in which each prompt appears once, and so does what neighbouring prompts start with."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from rlhf.kernels.attention import Segments
from rlhf.types import Branch, Group, PackedBatch, shared_length

_FEWEST_SHARED = 4  # tokens; fewer don't pay for what attention then has to do
_ROW_PER_REPEATED_TOKEN = 16


def _fed(branch: Branch) -> list[int]:
    """A branch's last target and what follows it predict nothing, so the model never sees them."""
    return branch.token_ids[: -1 - (branch.mask[::-1].index(True) if branch.mask else 0)]


def _shared(earlier: Group, group: Group) -> int:
    length = shared_length(earlier.prompt_ids, group.prompt_ids)
    return length if length >= _FEWEST_SHARED else 0


def row_length(groups: Sequence[Group]) -> int:
    apart = sum(len(group.prompt_ids) + sum(len(_fed(branch)) for branch in group.branches) for group in groups)
    return apart - sum(_shared(*neighbours) for neighbours in pairwise(groups))


def select(groups: Sequence[Group], branches: Sequence[Branch]) -> list[Group]:
    """The groups with only these branches, less the groups that have none of them."""
    chosen = set(branches)
    narrowed = (Group(group.prompt_ids, [b for b in group.branches if b in chosen]) for group in groups)
    return [group for group in narrowed if group.branches]


def micro_batches(
    groups: Sequence[Group], max_tokens: int, fill_tokens: int | None = None, may_split: bool = True
) -> list[list[Group]]:
    """Fills rows of at most `max_tokens`; a longer sequence gets a row to itself.

    A group that is too long for a row is split, which repeats its prompt. `fill_tokens` is for a device on which a
    longer row is no faster: groups share a row up to that length, and one group may have twice as much. A row then
    goes further only to save the next one from repeating a long start.
    """
    fill = fill_tokens or max_tokens

    def limit(usual: int, repeated: int) -> int:
        return min(max_tokens, max(usual, _ROW_PER_REPEATED_TOKEN * repeated))

    pieces = [p for g in groups for p in _pieces(g, limit(2 * fill, len(g.prompt_ids)))] if may_split else groups
    rows: list[list[Group]] = []
    length = 0
    for piece in pieces:
        own, shared = row_length([piece]), _shared(rows[-1][-1], piece) if rows else 0
        if rows and length + own - shared <= limit(fill, shared):
            rows[-1].append(piece)
            length += own - shared
        else:
            rows.append([piece])
            length = own
    return rows


def _pieces(group: Group, max_tokens: int) -> Iterator[Group]:
    branches: list[Branch] = []
    length = len(group.prompt_ids)
    for branch in group.branches:
        if branches and length + len(_fed(branch)) > max_tokens:
            yield Group(group.prompt_ids, branches)
            branches, length = [], len(group.prompt_ids)
        branches.append(branch)
        length += len(_fed(branch))
    yield Group(group.prompt_ids, branches)


def pack(groups: Sequence[Group], device: torch.device) -> PackedBatch:
    input_ids: list[int] = []
    position_ids: list[int] = []
    targets: list[int] = []
    predictors: list[int] = []
    query_lengths: list[int] = []
    key_lengths: list[int] = []
    key_indices: list[int] = []

    def add_segment(tokens: list[int], context: list[int]) -> range:
        places = range(len(input_ids), len(input_ids) + len(tokens))
        if tokens:
            input_ids.extend(tokens)
            position_ids.extend(range(len(context), len(context) + len(tokens)))
            query_lengths.append(len(tokens))
            key_lengths.append(len(context) + len(tokens))
            key_indices.extend([*context, *places])
        return places

    prompt: list[int] = []
    for number, group in enumerate(groups):
        prompt = prompt[: _shared(groups[number - 1], group) if number else 0]
        new = group.prompt_ids[len(prompt) :]  # it shares a segment with the first branch
        for branch in group.branches:
            places = add_segment(new + _fed(branch), context=prompt)
            prompt, own, new = [*prompt, *places[: len(new)]], places[len(new) :], []
            # Without a prompt the first token is no target.
            predictors.extend(branch.of_targets([prompt[-1] if prompt else -1, *own]))
            targets.extend(branch.targets)

    def tensor(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long).to(device, non_blocking=True)

    segments = Segments(query_lengths, key_lengths, tensor(key_indices))
    return PackedBatch(
        list(groups), tensor(input_ids), tensor(position_ids), segments, tensor(targets), tensor(predictors)
    )
