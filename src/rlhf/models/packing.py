"""Lays groups out as flat rows of tokens, in which each prompt appears only once.

So does a prefix that neighbouring prompts share, such as a system prompt, and so does every start that a
group's episodes have in common. Different images have different ids, so nothing past them is shared.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rlhf.images.image import Image
from rlhf.kernels.attention import Segments
from rlhf.kernels.recurrence import NOWHERE
from rlhf.models.image_layout import lay_out_images
from rlhf.types import Branch, Group, PackedBatch, RowImages, branches_of, shared_length

Integers = NDArray[np.integer]

ROUTES = "routes"  # the name of a completion's routes among its branch's `per_token`
FEWEST_SHARED = 4  # tokens; fewer don't pay for what attention then has to do
_ROW_PER_REPEATED_TOKEN = 12


def _input_ids(branch: Branch) -> Integers:
    """Returns the tokens that the model reads. A branch's last target and what follows it predict nothing."""
    return branch.token_ids[: -1 if branch.mask is None else np.flatnonzero(branch.mask)[-1]]


class _TreeNode(NamedTuple):
    """One sequence of a group's episodes. Its first `shared` tokens are those of the node before, or the prompt's."""

    number: int  # among the sequences of all the group's branches
    input_ids: Integers
    shared: int
    follows_prompt: bool


def _tree(group: Group) -> Iterator[_TreeNode]:
    """Yields the sequences of a group's episodes in sorted order, in which each shares most with the one before."""
    inputs = [ids[: np.flatnonzero(mask)[-1]] for branch in group.branches for ids, mask in branch.sequences]
    prompt = earlier = np.array(group.prompt_ids, np.int64)
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        with_prompt, with_earlier = shared_ids(inputs[index], prompt), shared_ids(inputs[index], earlier)
        follows_prompt = with_earlier < with_prompt + FEWEST_SHARED
        yield _TreeNode(
            index, earlier := inputs[index], with_prompt if follows_prompt else with_earlier, follows_prompt
        )


def shared_ids(first: Integers, second: Integers) -> int:
    """Returns the length of the prefix that two arrays of token ids have in common."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _has_episodes(group: Group) -> bool:
    return any(branch.sequences for branch in group.branches[:1])


def _branches_length(group: Group) -> int:
    """Returns the number of tokens that a group takes in a row, besides those of its prompt."""
    if _has_episodes(group):
        return sum(len(node.input_ids) - node.shared for node in _tree(group))
    return sum(map(len, map(_input_ids, group.branches)))


def shared_prefix(earlier: Group, group: Group) -> int:
    """Returns how many tokens of its prompt a group need not repeat, if it follows `earlier` in a row."""
    length = shared_length(earlier.prompt_ids, group.prompt_ids)
    return length if length >= FEWEST_SHARED else 0


def row_length(groups: Sequence[Group]) -> int:
    """Returns the number of tokens that `pack` would lay these groups out in."""
    unshared = sum(len(group.prompt_ids) + _branches_length(group) for group in groups)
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

    To avoid that repetition, a single group may be half as long again as `fill_tokens`.
    """
    usual = 3 * (fill_tokens or max_tokens) // 2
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
    if row_length([group]) <= max_tokens:
        yield group
        return
    branches: list[Branch] = []
    length = len(group.prompt_ids)
    for branch in group.branches:
        own = _branches_length(Group(group.prompt_ids, [branch]))
        if branches and length + own > max_tokens:
            yield Group(group.prompt_ids, branches)
            branches, length = [], len(group.prompt_ids)
        branches.append(branch)
        length += own
    yield Group(group.prompt_ids, branches)


class PackedRow(NamedTuple):
    """What a model needs for one pass over a row."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    segments: Segments
    images: RowImages | None


class RowBuilder:
    """Gathers a row's tokens segment by segment. A place is the index of a token's key among those of the row."""

    def __init__(self) -> None:
        self.length = 0
        self._input_ids, self._position_ids, self._key_indices = (list[Integers]() for _ in range(3))
        self._follows: list[int] = []

    def add(self, tokens: Integers, context: Integers) -> Integers:
        """Appends tokens that continue those at the places `context`, and returns the places of the whole sequence."""
        places = np.concatenate([context, np.arange(self.length, self.length + len(tokens))])
        if len(tokens):
            self.length += len(tokens)
            self._input_ids.append(tokens)
            self._position_ids.append(np.arange(len(context), len(places)))
            self._key_indices.append(places)
            self._follows.append(int(context[-1]) if len(context) else NOWHERE)
        return places

    def build(self, device: torch.device, images: Sequence[Image], cached: Sequence[Integers] = ()) -> PackedRow:
        """Returns the row as tensors. `cached` has the token ids of any keys whose places follow the row's own."""
        lengths = list(map(len, self._input_ids)), list(map(len, self._key_indices))
        segments = Segments(*lengths, _tensor(self._key_indices, device), self._follows)
        token_ids = np.concatenate([np.arange(0), *self._input_ids, *cached])
        if token_ids.min(initial=0) >= 0:
            return PackedRow(_tensor(self._input_ids, device), _tensor(self._position_ids, device), segments, None)
        layout = lay_out_images(token_ids, lengths[0], self._key_indices, images)
        segments.image_runs.extend((places, _tensor([keys], device)) for places, keys in layout.runs)
        shown = RowImages(layout.images, _tensor([layout.features], device)) if layout.images else None
        positions = torch.from_numpy(layout.position_ids).to(device, non_blocking=True)
        return PackedRow(_tensor([layout.input_ids], device), positions, segments, shown)


def _tensor(parts: list[Integers], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([np.arange(0), *parts], dtype=np.int64)).to(device, non_blocking=True)


def pack(groups: Sequence[Group], device: torch.device) -> PackedBatch:
    """Builds a model's inputs. Each branch is a segment of the row, which attends to itself and to what it follows."""
    row, predictors = RowBuilder(), list[Integers]()
    prompt: Integers = np.arange(0)  # the places of the current prompt's tokens
    for number, group in enumerate(groups):
        prompt = prompt[: shared_prefix(groups[number - 1], group) if number else 0]
        unwritten = np.array(group.prompt_ids[len(prompt) :], np.int64)
        if _has_episodes(group):
            prompt = row.add(unwritten, prompt)
            predictors += _add_episodes(row, group, prompt)
            continue
        # What isn't in the row yet shares a segment with the group's first branch.
        for branch in group.branches:
            places = row.add(np.concatenate([unwritten, _input_ids(branch)]), prompt)
            prompt, own, unwritten = places[: len(group.prompt_ids)], places[len(group.prompt_ids) :], unwritten[:0]
            # Without a prompt the first token is no target, so the mask drops the -1.
            predictors.append(branch.of_targets(np.concatenate([prompt[-1:] if len(prompt) else [-1], own])))
    branches = branches_of(groups)
    input_ids, position_ids, segments, images = row.build(device, [each for b in branches for each in b.images])
    return PackedBatch(
        *(list(groups), input_ids, position_ids, segments),
        targets=_tensor([branch.targets for branch in branches], device),
        predictors=_tensor(predictors, device),
        routes=_routes(branches, predictors, row.length, device),
        images=images,
    )


def _routes(
    branches: Sequence[Branch], predictors: list[Integers], length: int, device: torch.device
) -> torch.Tensor | None:
    """Returns the experts that the sampler took at each place of a row, if it has told them."""
    if not branches or any(ROUTES not in branch.per_token for branch in branches):
        return None
    by_target = np.concatenate([branch.per_token[ROUTES].numpy() for branch in branches])
    is_known, routes = by_target[:, 0, 0] >= 0, np.full((length, *by_target.shape[1:]), -1, np.int16)
    routes[np.concatenate(predictors)[is_known]] = by_target[is_known]
    return torch.from_numpy(routes).to(device, non_blocking=True)


def _add_episodes(row: RowBuilder, group: Group, prompt: Integers) -> list[Integers]:
    """Adds a group's sequences to the row as a tree, and returns for each the places that predict its targets."""
    masks = [mask for branch in group.branches for _, mask in branch.sequences]
    predictors, places = {}, prompt
    for node in _tree(group):
        places = row.add(node.input_ids[node.shared :], (prompt if node.follows_prompt else places)[: node.shared])
        predictors[node.number] = places[np.flatnonzero(masks[node.number]) - 1]
    return [predictors[index] for index in range(len(masks))]
