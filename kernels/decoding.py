"""Attention for one new token a row, where the rows of a group read a single copy of their prompt's keys."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .attention import AttentionOptions
from .attention_cpu import Partial


@dataclass(frozen=True)
class RowLayout:
    """Where the rows stand in a [prompts, seats] grid, and how long each one's prompt is."""

    prompt: Tensor
    seat: Tensor
    seats: int
    prompt_length: Tensor
    padding: Tensor  # [prompts, 1, 1, longest prompt], minus infinity where there is no token and else 0

    @staticmethod
    def of(prompt_lengths: list[int], rows_of_each: list[int], device: torch.device) -> "RowLayout":
        places = [(n, seat, prompt_lengths[n]) for n, rows in enumerate(rows_of_each) for seat in range(rows)]
        prompt, seat, length = torch.tensor(places, device=device).T.contiguous()
        is_absent = torch.arange(max(prompt_lengths), 0, -1) > torch.tensor(prompt_lengths)[:, None, None, None]
        padding = torch.where(is_absent, -torch.inf, 0.0).to(device)
        return RowLayout(prompt, seat, max(rows_of_each), length, padding)

    def select(self, rows: Tensor) -> "RowLayout":
        return RowLayout(self.prompt[rows], self.seat[rows], self.seats, self.prompt_length[rows], self.padding)

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """Each row's place in the grid, and each place's row. An empty one has the first row, and nothing reads it."""
        places = self.prompt * self.seats + self.seat
        rows = torch.arange(len(places), device=places.device)
        return places, places.new_zeros(len(self.padding) * self.seats).index_copy_(0, places, rows)

    def by_prompt(self, rows: Tensor) -> Tensor:
        """[rows, key heads, queries, ...] to [prompts, key heads, seats * queries, ...]."""
        return torch.unflatten(rows.index_select(0, self._places[1]), 0, (-1, self.seats)).transpose(1, 2).flatten(2, 3)

    def by_row(self, grid: Tensor) -> Tensor:
        """The inverse."""
        return torch.unflatten(grid, 2, (self.seats, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self._places[0])


class Written(NamedTuple):
    """How many tokens each row has cached. A kernel that reads the copy on the device can be replayed as it grows."""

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


def shared_prompt_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    layout: RowLayout,
    written: Written,
    options: AttentionOptions,
) -> Tensor:
    """Takes and returns [rows, heads, width], and caches the new key and value."""
    if options.backend == "triton":
        from .decoding_triton import attend

        return attend(query, key, value, cache, layout, written.on_device, options)
    prompt_keys, prompt_values = cache.prompts
    own_keys, own_values = (states[: len(key), :, : written.on_host + 1] for states in cache.own)
    own_keys[:, :, -1], own_values[:, :, -1] = key, value
    query, lengths = query.unflatten(1, (own_keys.shape[1], -1)), [prompt_keys.shape[2], own_keys.shape[2]]
    if options.suits_cpu_kernel(key, value, sum(lengths)):
        query = query.contiguous()
        on_prompt = Partial.of(
            layout.by_prompt(query), prompt_keys, prompt_values, options.scale, attn_mask=layout.padding
        )
        on_own = Partial.of(query, own_keys, own_values, options.scale)
        return on_own.joined(Partial(*map(layout.by_row, on_prompt))).to(value.dtype).flatten(1, 2)
    query = query * options.scale
    prompt_scores = layout.by_row(options.cap((layout.by_prompt(query) @ prompt_keys.mT).float()) + layout.padding)
    scores = torch.cat([prompt_scores, options.cap((query @ own_keys.mT).float())], dim=-1)
    if options.window is not None:
        scores[..., : -options.window].fill_(-torch.inf)
    shares = scores.softmax(-1).to(own_values.dtype).split(lengths, dim=-1)
    return torch.flatten(layout.by_row(layout.by_prompt(shares[0]) @ prompt_values) + shares[1] @ own_values, 1, 2)
