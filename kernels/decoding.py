"""Attention for one new token a row, where the rows of a group read a single copy of their prompt's keys."""

import torch
from torch import Tensor

from .attention import AttentionOptions
from .attention_cpu import PartialAttention
from .kv_cache import CacheLength, LayerCache, RowLayout


def shared_prompt_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    layout: RowLayout,
    written: CacheLength,
    options: AttentionOptions,
) -> Tensor:
    """Attends from each row's new token, and caches its key and value. Inputs and result are [rows, heads, width]."""
    if options.backend == "triton":
        from .decoding_triton import attend

        return attend(query, key, value, cache, layout, written.on_device, options)
    prompt_keys, prompt_values = cache.prompts
    own_keys, own_values = (states[: len(key), :, : written.on_host + 1] for states in cache.own)
    own_keys[:, :, -1], own_values[:, :, -1] = key, value
    query, lengths = query.unflatten(1, (own_keys.shape[1], -1)), [prompt_keys.shape[2], own_keys.shape[2]]
    if options.suits_cpu_kernel(key, value, sum(lengths)):
        query = query.contiguous()
        on_prompt = PartialAttention.of(
            layout.by_prompt(query), prompt_keys, prompt_values, options.scale, attn_mask=layout.padding
        )
        on_own = PartialAttention.of(query, own_keys, own_values, options.scale)
        return on_own.merged(PartialAttention(*map(layout.by_row, on_prompt))).to(value.dtype).flatten(1, 2)
    query = query * options.scale
    prompt_scores = layout.by_row(options.cap((layout.by_prompt(query) @ prompt_keys.mT).float()) + layout.padding)
    scores = torch.cat([prompt_scores, options.cap((query @ own_keys.mT).float())], dim=-1)
    if options.window is not None:
        scores[..., : -options.window].fill_(-torch.inf)
    shares = scores.softmax(-1).to(own_values.dtype).split(lengths, dim=-1)
    return torch.flatten(layout.by_row(layout.by_prompt(shares[0]) @ prompt_values) + shares[1] @ own_values, 1, 2)
