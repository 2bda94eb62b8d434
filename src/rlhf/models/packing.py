"""Lays groups out as flat rows of tokens, in which each prompt appears only once.

So does a prefix that neighbouring prompts share, such as a system prompt.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from rlhf.kernels.attention import Segments
from rlhf.types import Branch, Group, PackedBatch, shared_length

Integers = NDArray[np.integer]

_FEWEST_SHARED = 4  # tokens; fewer don't pay for what attention then has to do
_ROW_PER_REPEATED_TOKEN = 16


def _input_ids(branch: Branch) -> Integers:
    """Returns the tokens that the model reads. A branch's last target and what follows it predict nothing."""
    return branch.token_ids[: -1 if branch.mask is None else np.flatnonzero(branch.mask)[-1]]


def shared_prefix(earlier: Group, group: Group) -> int:
    """Returns how many tokens of its prompt a group need not repeat, if it follows `earlier` in a row."""
    length = shared_length(earlier.prompt_ids, group.prompt_ids)
    return length if length >= _FEWEST_SHARED else 0


def row_length(groups: Sequence[Group]) -> int:
    """Returns the number of tokens that `pack` would lay these groups out in."""
    unshared = sum(len(group.prompt_ids) + sum(map(len, map(_input_ids, group.branches))) for group in groups)
    return unshared - sum(shared_prefix(*neighbours) for neighbours in pairwise(groups))


def select(groups: Sequence[Group], branches: Sequence[Branch]) -> list[Group]:
    """Returns the groups with only these branches, leaving out the groups that have none of them."""
    chosen = set(branches)
    narrowed = (Group(group.prompt_ids, [b for b in group.branches if b in chosen]) for group in groups)
    return [group for group in narrowed if group.branches]


def micro_batches(
    groups: Sequence[Group], max_tokens: int, fill_tokens: int | None = None, may_split: bool = True
) -> list[list[Group]]:
    """Cuts groups into rows of at most `max_tokens`, in their order. A longer sequence gets a row to itself."""
    pieces = split_groups(groups, max_tokens, fill_tokens) if may_split else groups
    return fill_rows(pieces, max_tokens, fill_tokens)


def split_groups(groups: Sequence[Group], max_tokens: int, fill_tokens: int | None) -> list[Group]:
    """Splits each group that is too long for a row into pieces, all of which repeat its prompt.

    To avoid that repetition, a single group may be twice as long as `fill_tokens`.
    """
    usual = 2 * (fill_tokens or max_tokens)
    return [piece for group in groups for piece in _pieces(group, row_limit(max_tokens, usual, len(group.prompt_ids)))]


def fill_rows(groups: Sequence[Group], max_tokens: int, fill_tokens: int | None) -> list[list[Group]]:
    """Puts whole groups into rows, in their order.

    `fill_tokens` is for a device on which a longer row is no faster. A row then grows past that length only to save
    the next row from repeating a long prefix.
    """
    rows: list[list[Group]] = []
    length = 0
    for group in groups:
        own, shared = row_length([group]), shared_prefix(rows[-1][-1], group) if rows else 0
        if rows and length + own - shared <= row_limit(max_tokens, fill_tokens or max_tokens, shared):
            rows[-1].append(group)
            length += own - shared
        else:
            rows.append([group])
            length = own
    return rows


def row_limit(max_tokens: int, usual: int, repeated: int) -> int:
    """Returns how long a row may get, if starting another would mean computing `repeated` tokens again."""
    return min(max_tokens, max(usual, _ROW_PER_REPEATED_TOKEN * repeated))


def _pieces(group: Group, max_tokens: int) -> Iterator[Group]:
    branches: list[Branch] = []
    length = len(group.prompt_ids)
    for branch in group.branches:
        if branches and length + len(_input_ids(branch)) > max_tokens:
            yield Group(group.prompt_ids, branches)
            branches, length = [], len(group.prompt_ids)
        branches.append(branch)
        length += len(_input_ids(branch))
    yield Group(group.prompt_ids, branches)


def pack(groups: Sequence[Group], device: torch.device) -> PackedBatch:
    """Builds a model's inputs. Each branch is a segment of the row, which attends to itself and to its prompt."""
    input_ids, position_ids, key_indices, targets, predictors = (list[Integers]() for _ in range(5))
    end = 0  # of the row so far
    prompt = np.arange(0)  # the places in the row of the current prompt's tokens
    for number, group in enumerate(groups):
        prompt = prompt[: shared_prefix(groups[number - 1], group) if number else 0]
        # What isn't in the row yet shares a segment with the group's first branch.
        unwritten = np.array(group.prompt_ids[len(prompt) :], np.int64)
        for branch in group.branches:
            tokens = np.concatenate([unwritten, _input_ids(branch)])
            places = np.arange(end, end := end + len(tokens))
            if len(tokens):
                input_ids.append(tokens)
                position_ids.append(np.arange(len(prompt), len(prompt) + len(tokens)))
                key_indices.append(np.concatenate([prompt, places]))
            prompt, own = np.concatenate([prompt, places[: len(unwritten)]]), places[len(unwritten) :]
            unwritten = unwritten[:0]
            # Without a prompt the first token is no target, so the mask drops the -1.
            predictors.append(branch.of_targets(np.concatenate([prompt[-1:] if len(prompt) else [-1], own])))
            targets.append(branch.targets)

    def tensor(parts: list[Integers]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([np.arange(0), *parts], dtype=np.int64)).to(device, non_blocking=True)

    segments = Segments(list(map(len, input_ids)), list(map(len, key_indices)), tensor(key_indices))
    return PackedBatch(
        list(groups), tensor(input_ids), tensor(position_ids), segments, tensor(targets), tensor(predictors)
    )
