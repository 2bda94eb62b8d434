# mypy: allow-untyped-decorators
"""Decoding attention as one launch whose arguments never change, so that a CUDA graph can replay it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .attention import AttentionOptions
from .kv_cache import LayerCache, RowLayout
from .logprobs_triton import soft_cap

_SMALLEST_SIDE = 16  # of a matrix product
_BLOCK_BYTES = 1 << 14


@triton.jit
def _scaled(scores: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    scores *= scale
    if cap is not None:
        scores = soft_cap(scores, cap)
    return scores


@triton.jit
def _accumulate(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, start: tl.tensor, end: tl.tensor, peak: tl.tensor,
    mass: tl.tensor, mixed: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds the keys from `start` to `end` to an online softmax: its largest score, its sum and its weighted values."""
    depth, value_depth = tl.arange(0, queries.shape[1])[None, :], tl.arange(0, mixed.shape[1])[None, :]
    for first in range(start, end, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        is_key = (column < end)[:, None]
        block = tl.load(keys + column[:, None] * WIDTH + depth, is_key & (depth < WIDTH), 0.0)
        scores = _scaled(tl.dot(queries, tl.trans(block), input_precision="ieee"), scale, cap)
        scores = tl.where((column < end)[None, :], scores, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp(scores - top[:, None]), tl.exp(peak - top)
        block = tl.load(values + column[:, None] * VALUE_WIDTH + value_depth, is_key & (value_depth < VALUE_WIDTH), 0.0)
        mixed = tl.dot(shares.to(block.dtype), block, mixed * decay[:, None], input_precision="ieee")
        peak, mass = top, mass * decay + tl.sum(shares, 1)
    return peak, mass, mixed


@triton.jit(do_not_specialize=["longest", "capacity"])
def append_and_attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, prompt_keys: tl.tensor, prompt_values: tl.tensor,
    own_keys: tl.tensor, own_values: tl.tensor, prompts: tl.tensor, prompt_lengths: tl.tensor, written: tl.tensor,
    result: tl.tensor, longest: tl.tensor, capacity: tl.tensor, scale: tl.tensor, window: tl.tensor, cap: tl.tensor,
    sinks: tl.tensor, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, HEADS: tl.constexpr,
    DEPTH: tl.constexpr, VALUE_DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Caches the new key and value, and attends over the prompt's keys and the row's own.

    Each program takes one key head of one row, with the `GROUP` query heads that share it.
    """
    row, key_head, key_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    own = row.to(tl.int64) * key_heads + key_head
    shared = tl.load(prompts + row).to(tl.int64) * key_heads + key_head
    head, depth, value_depth = tl.arange(0, HEADS)[:, None], tl.arange(0, DEPTH), tl.arange(0, VALUE_DEPTH)
    queries = tl.load(query + (own * GROUP + head) * WIDTH + depth[None, :], (head < GROUP) & (depth < WIDTH), 0.0)

    count = tl.load(written + row).to(tl.int32)
    new_key = tl.load(key + own * WIDTH + depth, depth < WIDTH, 0.0)
    new_value = tl.load(value + own * VALUE_WIDTH + value_depth, value_depth < VALUE_WIDTH, 0.0)
    own_keys += own * capacity * WIDTH
    own_values += own * capacity * VALUE_WIDTH
    tl.store(own_keys + count * WIDTH + depth, new_key, depth < WIDTH)
    tl.store(own_values + count * VALUE_WIDTH + value_depth, new_value, value_depth < VALUE_WIDTH)

    peak = _scaled(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1), scale, cap)
    mass = tl.full((HEADS,), 1.0, tl.float32)
    mixed = tl.zeros((HEADS, VALUE_DEPTH), tl.float32) + new_value.to(tl.float32)[None, :]
    prompt_start, own_start = longest - tl.load(prompt_lengths + row).to(tl.int32), 0
    if window is not None:
        prompt_start = tl.maximum(prompt_start, longest + count + 1 - window)
        own_start = tl.maximum(0, count + 1 - window)
    peak, mass, mixed = _accumulate(
        queries, prompt_keys + shared * longest * WIDTH, prompt_values + shared * longest * VALUE_WIDTH,
        prompt_start, longest, peak, mass, mixed, scale, cap, WIDTH, VALUE_WIDTH, COLUMNS,
    )  # fmt: skip
    peak, mass, mixed = _accumulate(
        queries, own_keys, own_values, own_start, count, peak, mass, mixed, scale, cap, WIDTH, VALUE_WIDTH, COLUMNS
    )
    if sinks is not None:
        own_heads = tl.arange(0, HEADS)
        mass += tl.exp(tl.load(sinks + key_head * GROUP + own_heads, own_heads < GROUP, 0.0).to(tl.float32) - peak)
    tl.store(
        result + (own * GROUP + head) * VALUE_WIDTH + value_depth[None, :],
        (mixed / mass[:, None]).to(result.dtype.element_ty),
        (head < GROUP) & (value_depth < VALUE_WIDTH),
    )


def shapes(group: int, width: int, value_width: int, dtype: torch.dtype) -> dict[str, int]:
    """Returns the kernel's compile-time settings."""
    heads, depth, value_depth = (max(_SMALLEST_SIDE, triton.next_power_of_2(n)) for n in (group, width, value_width))
    columns = max(_SMALLEST_SIDE, min(128, _BLOCK_BYTES // dtype.itemsize // max(depth, value_depth)))
    sizes = {"GROUP": group, "WIDTH": width, "VALUE_WIDTH": value_width}
    padded = {"HEADS": heads, "DEPTH": depth, "VALUE_DEPTH": value_depth, "COLUMNS": columns}
    return sizes | padded | {"num_warps": 4, "num_stages": 3}


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    layout: RowLayout,
    written: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """Launches the kernel for `shared_prompt_attention`."""
    (rows, heads, width), (_, key_heads, value_width) = query.shape, value.shape
    result = query.new_empty(rows, heads, value_width)
    with torch.cuda.device_of(query):
        append_and_attend[(rows, key_heads)](
            *(query.contiguous(), key.contiguous(), value.contiguous(), *cache.prompts, *cache.own),
            *(layout.prompt, layout.prompt_length, written, result, cache.prompts[0].shape[2], cache.own[0].shape[2]),
            *(float(options.scale), options.window, None if options.softcap is None else float(options.softcap)),
            options.sinks,
            **shapes(heads // key_heads, width, value_width, query.dtype),
        )
    return result
