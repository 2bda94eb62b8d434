"""Attention for one new token a row, where the rows of a group read a single copy of their prompt's keys."""

import torch
from torch import Tensor

from . import decoding_c
from .attention import AttentionOptions
from .attention_cpu import PartialAttention
from .attention_sinks import with_sinks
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

        return attend(query, key, value, cache, layout, written.of_rows, options)
    if options.backend == "c":
        return decoding_c.attend(query, key, value, cache, layout, written.of_rows, options)
    prompts, *_, longest = layout.padding.shape
    prompt_keys, prompt_values = (states[:prompts, :, -longest:] for states in cache.prompts)
    own_keys, own_values = (states[: len(key), :, : written.most + 1] for states in cache.own)
    if written.is_even:
        own_keys[:, :, -1], own_values[:, :, -1] = key, value
    else:
        rows = torch.arange(len(key), device=key.device)
        own_keys[rows, :, written.of_rows], own_values[rows, :, written.of_rows] = key, value
    query, lengths = query.unflatten(1, (own_keys.shape[1], -1)), [longest, own_keys.shape[2]]
    if options.suits_cpu_kernel(key, value, sum(lengths)):
        query = query.contiguous()
        on_prompt = PartialAttention.of(
            layout.by_prompt(query), prompt_keys, prompt_values, options.scale, attn_mask=layout.padding
        )
        on_own = PartialAttention.of(query, own_keys, own_values, options.scale, attn_mask=written.padding)
        on_prompt = PartialAttention(*map(layout.by_row, on_prompt))
        if options.sinks is None:
            return on_own.merged(on_prompt).to(value.dtype).flatten(1, 2)
        attended, logsumexp = (each.flatten(1, 2) for each in on_own.joined(on_prompt))
        return with_sinks(attended, logsumexp, options.sinks)[0].to(value.dtype)
    query = query * options.scale
    prompt_scores = layout.by_row(options.cap((layout.by_prompt(query) @ prompt_keys.mT).float()) + layout.padding)
    own_scores = options.cap((query @ own_keys.mT).float())
    scores = torch.cat([prompt_scores, own_scores if written.padding is None else own_scores + written.padding], dim=-1)
    if options.window is not None:
        columns = torch.arange(-longest, written.most + 1, device=key.device)
        scores.masked_fill_(written.of_rows[:, None, None, None] - columns >= options.window, -torch.inf)
    shares = options.softmax(scores, (*query.shape[1:3], 1)).to(own_values.dtype).split(lengths, dim=-1)
    return torch.flatten(layout.by_row(layout.by_prompt(shares[0]) @ prompt_values) + shares[1] @ own_values, 1, 2)
