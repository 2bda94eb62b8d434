"""Attention over a packed row on a CPU as one compiled call, with windows, soft caps and sinks and without any mask."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention_sinks import sinks_gradient
from .c_compiler import kernel

_MOST_PARTS = 16  # each takes a copy of the keys' and values' gradients


class RowSettings(NamedTuple):
    """A row's segments, as `Segments` describes them, and a layer's settings. A soft cap of 0 is none."""

    query_starts: Tensor
    key_starts: Tensor
    key_indices: Tensor
    window: int
    scale: float
    softcap: float


def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, settings: RowSettings) -> Tensor:
    """Runs the kernel for `segment_attention`."""
    assert query.dtype == key.dtype == value.dtype
    assert (query.shape[1] % key.shape[1], query.shape[2], key.shape[:2]) == (0, key.shape[2], value.shape[:2])
    assert len(query) == settings.query_starts[-1]
    inputs = (each.contiguous() for each in (query, key, value))
    sinks = None if sinks is None else sinks.float().reshape(query.shape[1]).contiguous()
    attended: Tensor = _Attention.apply(*inputs, sinks, settings)  # type: ignore[no-untyped-call]
    return attended


def _parts(key_heads: int) -> int:
    """Returns into how many tasks a key head's work is split, so that all threads get equally many."""
    threads = torch.get_num_threads()
    return min(_MOST_PARTS, threads // math.gcd(threads, key_heads))


def _run(name: str, settings: RowSettings, parts: int, tensors: tuple[Any, ...], *gradients: Tensor) -> None:
    query, key, value, sinks, result, logsumexp = tensors
    query_starts, key_starts, key_indices, window, scale, softcap = settings
    key_heads = key.shape[1]
    sizes = {"GROUP": query.shape[1] // key_heads, "WIDTH": key.shape[2], "VALUE_WIDTH": value.shape[2]}
    fields = [query, key, value, query_starts, key_starts, key_indices, sinks, result, logsumexp]
    fields += [len(query_starts) - 1, key_heads, parts, window, float(scale), float(softcap), *gradients]
    kernel("attention.c", name, query.dtype, **sizes)(key_heads * parts, query.numel(), fields)


class _Attention(torch.autograd.Function):
    """Keeps its inputs, its result and each query's log-sum-exp, from which the backward pass computes the scores."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, settings: RowSettings
    ) -> Tensor:
        result = query.new_empty(*query.shape[:2], value.shape[2])
        tensors = query, key, value, sinks, result, query.new_empty(query.shape[:2], dtype=torch.float32)
        _run("forward", settings, _parts(key.shape[1]), tensors)
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, result, logsumexp = tensors = ctx.saved_tensors
        parts, query_grad = _parts(key.shape[1]), torch.empty_like(query)
        by_part = [each.new_zeros(len(each), parts, *each.shape[1:], dtype=torch.float32) for each in (key, value)]
        _run("backward", ctx.settings, parts, tensors, gradient.contiguous(), query_grad, *by_part)
        of_sinks = None if sinks is None else sinks_gradient(gradient, result, logsumexp, sinks)
        return query_grad, *(each.sum(1).to(key.dtype) for each in by_part), of_sinks, None
