"""Attention for one new token a row, where the rows of a group read a single copy of their prompt's keys."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .attention import AttentionOptions


@dataclass(frozen=True)
class RowLayout:
    """Where the rows stand in a [prompts, seats] grid, and how long each one's prompt is."""

    prompt: Tensor
    seat: Tensor
    seats: int
    prompt_length: Tensor
    padding: Tensor  # [rows, 1, 1, longest prompt], true where there is no token

    @staticmethod
    def of(prompt_lengths: list[int], rows_of_each: list[int], device: torch.device) -> "RowLayout":
        places = [(n, seat, prompt_lengths[n]) for n, rows in enumerate(rows_of_each) for seat in range(rows)]
        prompt, seat, length = torch.tensor(places, device=device).T.contiguous()
        padding = torch.arange(max(prompt_lengths), 0, -1, device=device) > length[:, None, None, None]
        return RowLayout(prompt, seat, max(rows_of_each), length, padding)

    def select(self, rows: Tensor) -> "RowLayout":
        return RowLayout(self.prompt[rows], self.seat[rows], self.seats, self.prompt_length[rows], self.padding[rows])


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
    query = (query * options.scale).unflatten(1, (own_keys.shape[1], -1))
    on_prompt = options.cap(_per_prompt(query, prompt_keys.mT, layout).float()).masked_fill_(layout.padding, -torch.inf)
    scores = torch.cat([on_prompt, options.cap((query @ own_keys.mT).float())], dim=-1)
    if options.window is not None:
        scores[..., : -options.window].fill_(-torch.inf)
    shares = scores.softmax(-1).to(own_values.dtype).split([prompt_keys.shape[2], own_keys.shape[2]], dim=-1)
    return torch.flatten(_per_prompt(shares[0], prompt_values, layout) + shares[1] @ own_values, 1, 2)


def _per_prompt(rows: Tensor, matrices: Tensor, layout: RowLayout) -> Tensor:
    """Multiplies each row by its prompt's matrix, as one product a prompt."""
    grid = rows.new_zeros(len(matrices), rows.shape[1], layout.seats, *rows.shape[2:])
    grid[layout.prompt, :, layout.seat] = rows
    return torch.unflatten(grid.flatten(2, 3) @ matrices, 2, (layout.seats, -1))[layout.prompt, :, layout.seat]
