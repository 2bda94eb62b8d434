"""Decoding attention on a CPU as one call, which reads the cache where it lies and only as far as each row has got."""

import sys

from torch import Tensor

from .attention import AttentionOptions
from .c_compiler import kernel
from .kv_cache import LayerCache, RowLayout


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    layout: RowLayout,
    written: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """Runs the kernel for `shared_prompt_attention`."""
    (rows, heads, width), (_, key_heads, value_width) = query.shape, value.shape
    assert query.dtype == key.dtype == value.dtype == cache.own[0].dtype
    query, key, value = (
        each if each.stride()[1:] == (each.shape[2], 1) else each.contiguous() for each in (query, key, value)
    )
    result = query.new_empty(rows, heads, value_width)
    longest, capacity = cache.prompts[0].shape[2], cache.own[0].shape[2]
    sizes = {"GROUP": heads // key_heads, "WIDTH": width, "VALUE_WIDTH": value_width}
    sinks = None if options.sinks is None else options.sinks.float().reshape(heads).contiguous()
    fields = [query, key, value, query.stride(0), key.stride(0), value.stride(0), *cache.prompts, *cache.own]
    fields += [layout.prompt, layout.prompt_length, written, sinks, result, rows, key_heads, longest, capacity]
    fields += [options.window or sys.maxsize, float(options.scale), float(options.softcap or 0)]
    launch = kernel("decoding.c", "append_and_attend", query.dtype, **sizes)
    launch(rows * key_heads, (longest + capacity) * width, fields)
    return result
