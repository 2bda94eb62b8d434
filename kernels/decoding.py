"""Attention for one new token a row, where the rows of a group read a single copy of their prompt's keys."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import AttentionOptions


@dataclass(frozen=True)
class RowLayout:
    """Where the rows stand in a [prompts, seats] grid, and how much padding precedes each prompt."""

    prompt: Tensor
    seat: Tensor
    seats: int
    padding: Tensor  # [rows, 1, 1, longest prompt], true where there is no token


def shared_prompt_attention(
    query: Tensor,
    prompt_cache: tuple[Tensor, Tensor],
    own_cache: tuple[Tensor, Tensor],
    layout: RowLayout,
    options: AttentionOptions,
) -> Tensor:
    """Takes and returns [rows, heads, width].

    Both caches are keys and values of [prompts or rows, key heads, tokens, width]. Prompts are padded on the left, so
    a column lies equally far behind the new token in every row. A row's own cache ends with the new token.
    """
    (prompt_keys, prompt_values), (own_keys, own_values) = prompt_cache, own_cache
    query = (query * options.scale).unflatten(1, (own_keys.shape[1], -1))
    on_prompt = options.cap(_per_prompt(query, prompt_keys.mT, layout).float()).masked_fill_(layout.padding, -torch.inf)
    scores = torch.cat([on_prompt, options.cap((query @ own_keys.mT).float())], dim=-1)
    if options.window is not None:
        scores[..., : -options.window] = -torch.inf
    shares = scores.softmax(-1).to(own_values.dtype).split([prompt_keys.shape[2], own_keys.shape[2]], dim=-1)
    return torch.flatten(_per_prompt(shares[0], prompt_values, layout) + shares[1] @ own_values, 1, 2)


def _per_prompt(rows: Tensor, matrices: Tensor, layout: RowLayout) -> Tensor:
    """Multiplies each row by its prompt's matrix, as one product a prompt."""
    grid = rows.new_zeros(len(matrices), rows.shape[1], layout.seats, *rows.shape[2:])
    grid[layout.prompt, :, layout.seat] = rows
    return torch.unflatten(grid.flatten(2, 3) @ matrices, 2, (layout.seats, -1))[layout.prompt, :, layout.seat]
