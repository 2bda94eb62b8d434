"""Lays groups out as flat rows in which each prompt appears once."""

from collections.abc import Iterator, Sequence

import torch

from rlhf.kernels.attention import Segments
from rlhf.types import Branch, Group, PackedBatch


def _fed(branch: Branch) -> list[int]:
    """A branch's last token predicts nothing, so the model never sees it."""
    return branch.token_ids[:-1]


def row_length(groups: Sequence[Group]) -> int:
    return sum(len(group.prompt_ids) + sum(len(_fed(branch)) for branch in group.branches) for group in groups)


def select(groups: Sequence[Group], branches: Sequence[Branch]) -> list[Group]:
    """The groups with only these branches, less the groups that have none of them."""
    chosen = set(branches)
    narrowed = (Group(group.prompt_ids, [b for b in group.branches if b in chosen]) for group in groups)
    return [group for group in narrowed if group.branches]


def micro_batches(groups: Sequence[Group], max_tokens: int, fill_tokens: int | None = None) -> list[list[Group]]:
    """Fills rows of at most `max_tokens`; a longer sequence gets a row to itself.

    A group is split, and its prompt repeated, only if it can't fit in any row. Groups share a row only up to
    `fill_tokens`, for a device on which a longer row is no faster.
    """
    pieces = [piece for group in groups for piece in _pieces(group, max_tokens)]
    rows: list[list[Group]] = []
    room = 0
    for piece in pieces:
        length = row_length([piece])
        if length > room:
            rows.append([])
            room = fill_tokens or max_tokens
        rows[-1].append(piece)
        room -= length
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

    def add_segment(tokens: list[int], context: range) -> range:
        places = range(len(input_ids), len(input_ids) + len(tokens))
        if tokens:
            input_ids.extend(tokens)
            position_ids.extend(range(len(context), len(context) + len(tokens)))
            query_lengths.append(len(tokens))
            key_lengths.append(len(context) + len(tokens))
            key_indices.extend([*context, *places])
        return places

    for group in groups:
        prompt = add_segment(group.prompt_ids, context=range(0))
        for branch in group.branches:
            predictors.extend(branch.of_targets([prompt[-1], *add_segment(_fed(branch), context=prompt)]))
            targets.extend(branch.targets)

    def tensor(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long).to(device, non_blocking=True)

    segments = Segments(query_lengths, key_lengths, tensor(key_indices))
    return PackedBatch(
        list(groups), tensor(input_ids), tensor(position_ids), segments, tensor(targets), tensor(predictors)
    )
