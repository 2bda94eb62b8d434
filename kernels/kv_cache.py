"""The keys and values that decoding keeps: one copy of each prompt's for its whole group, and each row's own."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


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
    def of(prompt_lengths: list[int], rows_of_each: list[int], device: torch.device) -> "RowLayout":
        places = [(n, slot, prompt_lengths[n]) for n, rows in enumerate(rows_of_each) for slot in range(rows)]
        prompt, slot, length = torch.tensor(places, device=device).T.contiguous()
        is_absent = torch.arange(max(prompt_lengths), 0, -1) > torch.tensor(prompt_lengths)[:, None, None, None]
        padding = torch.where(is_absent, -torch.inf, 0.0).to(device)
        return RowLayout(prompt, slot, max(rows_of_each), length, padding)

    def select(self, rows: Tensor) -> "RowLayout":
        """Returns the layout of only these rows, each of which keeps its slot."""
        return RowLayout(self.prompt[rows], self.slot[rows], self.slots, self.prompt_length[rows], self.padding)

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


class CacheLength(NamedTuple):
    """The number of generated tokens that each row has cached.

    A kernel that reads the copy on the device can be replayed in a CUDA graph while the number grows.
    """

    on_host: int
    on_device: Tensor


class LayerCache:
    """One layer's keys and values, as [prompts or rows, key heads, tokens, width], made once at their full size.

    Prompts are padded on the left, so a column lies equally far behind the new token in every row.
    """

    def __init__(self, prompts: list[tuple[Tensor, Tensor]], rows: int, capacity: int) -> None:
        self.prompts = [
            pad_sequence(list(states), batch_first=True, padding_side="left").transpose(1, 2).contiguous()
            for states in zip(*prompts, strict=True)
        ]
        self.own = [states.new_empty(rows, states.shape[1], capacity, states.shape[3]) for states in self.prompts]
