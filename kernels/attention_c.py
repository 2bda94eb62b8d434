"""Attention over a packed row on a CPU as one compiled call, with windows, soft caps and sinks and without any mask."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .attention_sinks import sinks_gradient
from .c_compiler import kernel

if TYPE_CHECKING:
    from .attention import AttentionOptions, Segments

_MOST_PARTS = 16  # each takes a copy of the keys' and values' gradients


def attend(query: Tensor, key: Tensor, value: Tensor, segments: "Segments", options: "AttentionOptions") -> Tensor:
    """Runs the kernel for `segment_attention`."""
    assert query.dtype == key.dtype == value.dtype
    inputs = (each.contiguous() for each in (query, key, value))
    sinks = None if options.sinks is None else options.sinks.float().contiguous()
    attended: Tensor = _Attention.apply(*inputs, sinks, segments, options)  # type: ignore[no-untyped-call]
    return attended


def _parts(key_heads: int) -> int:
    """Returns into how many tasks a key head's work is split, so that all threads get equally many."""
    threads = torch.get_num_threads()
    return min(_MOST_PARTS, threads // math.gcd(threads, key_heads))


def _run(name: str, ctx: Any, parts: int, tensors: tuple[Any, ...], *gradients: Tensor) -> None:
    query, key, value, sinks, result, logsumexp = tensors
    segments, options, key_heads = ctx.segments, ctx.options, key.shape[1]
    query_starts, key_starts, _, most_keys = segments.bounds
    sizes = {"GROUP": query.shape[1] // key_heads, "WIDTH": key.shape[2], "VALUE_WIDTH": value.shape[2]}
    kernel("attention.c", name, query.dtype, **sizes)(
        *(key_heads * parts, query.numel()),
        *(query, key, value, query_starts, key_starts, segments.key_indices, sinks, result, logsumexp),
        *(len(segments.query_lengths), key_heads, parts, min(options.window or most_keys, most_keys)),
        *(float(options.scale), float(options.softcap or 0), *gradients),
    )


class _Attention(torch.autograd.Function):
    """Keeps its inputs, its result and each query's log-sum-exp, from which the backward pass computes the scores."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        segments: "Segments",
        options: "AttentionOptions",
    ) -> Tensor:
        result = query.new_empty(*query.shape[:2], value.shape[2])
        tensors = query, key, value, sinks, result, query.new_empty(query.shape[:2], dtype=torch.float32)
        ctx.segments, ctx.options = segments, options
        _run("forward", ctx, _parts(key.shape[1]), tensors)
        ctx.save_for_backward(*tensors)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, result, logsumexp = tensors = ctx.saved_tensors
        parts, query_grad = _parts(key.shape[1]), torch.empty_like(query)
        by_part = [each.new_zeros(len(each), parts, *each.shape[1:], dtype=torch.float32) for each in (key, value)]
        _run("backward", ctx, parts, tensors, gradient.contiguous(), query_grad, *by_part)
        of_sinks = None if sinks is None else sinks_gradient(gradient, result, logsumexp, sinks)
        return query_grad, *(each.sum(1).to(key.dtype) for each in by_part), of_sinks, None, None
