"""The keys and values that decoding keeps: one copy of each prompt's for its whole group, and each row's own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class RowLayout:
    """Says which prompt each decoding row belongs to, so that a prompt's rows can attend to its keys together.

    The rows lie in a [prompts, slots] grid. `prompt`, `slot` and `prompt_length` have an element for each row.
    """

    prompt: Tensor
    slot: Tensor
    slots: int
    prompt_length: Tensor
    padding: Tensor  # [prompts, 1, 1, longest prompt], minus infinity where there is no token and else 0

    @staticmethod
    def of(prompt_lengths: Sequence[int], prompt_of_each_row: Sequence[int], device: torch.device) -> "RowLayout":
        rows, places = Counter[int](), []
        for number in prompt_of_each_row:
            places.append((number, rows[number], prompt_lengths[number]))
            rows[number] += 1
        prompt, slot, length = torch.tensor(places, device=device).T.contiguous()
        is_absent = torch.arange(max(prompt_lengths), 0, -1) > torch.tensor(prompt_lengths)[:, None, None, None]
        return RowLayout(prompt, slot, max(rows.values()), length, torch.where(is_absent, -torch.inf, 0.0).to(device))

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Each row's place in the grid, and each place's row. An empty place has row 0, and its result is unused."""
        places = self.prompt * self.slots + self.slot
        rows = torch.arange(len(places), device=places.device)
        return places, places.new_zeros(len(self.padding) * self.slots).index_copy_(0, places, rows)

    def by_prompt(self, rows: Tensor) -> Tensor:
        """Regroups [rows, key heads, queries, ...] as [prompts, key heads, slots * queries, ...]."""
        return torch.unflatten(rows.index_select(0, self._places[1]), 0, (-1, self.slots)).transpose(1, 2).flatten(2, 3)

    def by_row(self, grid: Tensor) -> Tensor:
        """Undoes `by_prompt`."""
        return torch.unflatten(grid, 2, (self.slots, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._places[0])


@dataclass(frozen=True)
class CacheLength:
    """The number of generated tokens that each row has cached. Rows differ if they joined the batch at different times.

    A kernel that reads only `of_rows`, which is on the device, can be replayed in a CUDA graph while the numbers grow.
    """

    of_rows: Tensor
    most: int
    is_even: bool

    @cached_property
    def padding(self) -> Tensor | None:
        """A mask of [rows, 1, 1, most + 1], which is minus infinity after each row's new token. Even rows need none."""
        if self.is_even:
            return None
        columns = torch.arange(self.most + 1, device=self.of_rows.device)
        return torch.where(columns > self.of_rows[:, None, None, None], -torch.inf, 0.0)


class CacheShape(NamedTuple):
    """How many prompts a cache has room for and how long each may be, and likewise for the rows' own tokens."""

    prompts: int
    prompt_tokens: int
    rows: int
    row_tokens: int

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.rows * self.row_tokens


class LayerCache:
    """One layer's keys and values, as [prompts or rows, key heads, tokens, width].

    Prompts are padded on the left, so a prompt's last token is always in the last column. Unused places are masked,
    and hold zeros or old states, since even a masked NaN would spread.
    """

    def __init__(self, key: Tensor, value: Tensor, shape: CacheShape) -> None:
        """Makes an empty cache for states like `key` and `value`, which are [tokens, key heads, width]."""
        self.prompts = [
            each.new_zeros(shape.prompts, each.shape[1], shape.prompt_tokens, each.shape[2]) for each in (key, value)
        ]
        self.own = [each.new_zeros(shape.rows, each.shape[1], shape.row_tokens, each.shape[2]) for each in (key, value)]

    @staticmethod
    def of(prompts: Sequence[tuple[Tensor, Tensor]], rows: int, row_tokens: int) -> "LayerCache":
        """Returns a cache that holds these prompts' keys and values."""
        cache = LayerCache(*prompts[0], CacheShape(len(prompts), max(len(key) for key, _ in prompts), rows, row_tokens))
        for number, (key, value) in enumerate(prompts):
            cache.write_prompt(number, key, value)
        return cache

    def write_prompt(self, number: int, key: Tensor, value: Tensor, following: int = 0) -> None:
        """Writes a part of a prompt, after which it has `following` more tokens."""
        for cached, states in zip(self.prompts, (key, value), strict=True):
            end = cached.shape[2] - following
            cached[number, :, end - len(states) : end] = states.transpose(0, 1)

    def resize(self, shape: CacheShape) -> None:
        """Changes the room, and keeps the states that still fit."""
        self.prompts = [
            _resized(each, shape.prompts, shape.prompt_tokens, is_left_padded=True) for each in self.prompts
        ]
        self.own = [_resized(each, shape.rows, shape.row_tokens, is_left_padded=False) for each in self.own]


def _resized(states: Tensor, count: int, tokens: int, is_left_padded: bool) -> Tensor:
    more_rows, more_tokens = count - len(states), tokens - states.shape[2]
    columns = (more_tokens, 0) if is_left_padded else (0, more_tokens)
    return F.pad(states, (0, 0, *columns, 0, 0, 0, more_rows)) if more_rows or more_tokens else states
