"""Attention in blocks with torch's fused CPU kernel, which reads shared keys where they lie and needs no mask.

Each block is a run of queries against a run of keys. Its log-sum-exp says how much of each query's attention it holds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention_sinks import sinks_gradient, with_sinks

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Block(NamedTuple):
    """A range of a row's queries that attends to a range of its keys. It is causal if the two are the same range."""

    queries: slice
    keys: slice

    @property
    def is_causal(self) -> bool:
        return self.queries == self.keys


class PartialAttention(NamedTuple):
    """Attention over only some of the keys: its result, [..., queries, width], and log-sum-exp, [..., queries]."""

    attended: Tensor
    logsumexp: Tensor

    @staticmethod
    def of(query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> "PartialAttention":
        """Runs torch's fused kernel, which takes it for granted that the last dimensions are contiguous."""
        return PartialAttention(*_forward(query, key, value, scale=scale, **masking))

    def joined(self, other: "PartialAttention") -> "PartialAttention":
        return PartialAttention(self.merged(other), self.logsumexp.logaddexp(other.logsumexp))

    def merged(self, other: "PartialAttention") -> Tensor:
        """Returns the attention over the keys of both, in fp32."""
        return self.attended.float().lerp(
            other.attended.float(), (other.logsumexp - self.logsumexp).sigmoid()[..., None]
        )


def block_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Attends block by block, on [tokens, heads, width]. The causal blocks must come first, and tile the row."""
    attended: Tensor = _BlockAttention.apply(query, key, value, blocks, scale, sinks)  # type: ignore[no-untyped-call]
    return attended


def _by_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Views the inputs as [key heads, query heads of each, tokens, width].

    The kernel's backward pass then gives each thread a whole key head.
    """
    grouped = query.unflatten(1, (key.shape[1], -1))
    shared = (states[:, :, None].expand(-1, -1, grouped.shape[2], -1) for states in (key, value))
    return [states.permute(1, 2, 0, 3) for states in (grouped, *shared)]


class _BlockAttention(torch.autograd.Function):
    """Runs the fused kernel on each block, and merges the blocks of a query by their log-sum-exps."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Sequence[Block],
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        query, key, value = (states.contiguous() for states in (query, key, value))
        result = torch.empty_like(query, dtype=torch.float32)
        (q, k, v), attended = _by_head(query, key, value), _by_head(result, key, value)[0]
        logsumexp = attended.new_empty(attended.shape[:-1])
        for block in blocks:
            queries, keys = block
            part = PartialAttention.of(q[:, :, queries], k[:, :, keys], v[:, :, keys], scale, is_causal=block.is_causal)
            if not block.is_causal:
                part = PartialAttention(attended[:, :, queries], logsumexp[:, :, queries]).joined(part)
            attended[:, :, queries], logsumexp[:, :, queries] = part
        if sinks is not None:
            result, by_token = with_sinks(result, logsumexp.flatten(0, 1).T, sinks)
            logsumexp = by_token.T.contiguous().view_as(logsumexp)
        result = result.to(query.dtype)
        ctx.save_for_backward(query, key, value, result, logsumexp, sinks)
        ctx.blocks, ctx.scale = blocks, scale
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Sums the blocks' gradients. Given the whole result and log-sum-exp, the kernel returns one block's share."""
        query, key, value, result, logsumexp, sinks = ctx.saved_tensors
        q, k, v = _by_head(query, key, value)
        output_grad, attended = (_by_head(states.contiguous(), key, value)[0] for states in (gradient, result))
        totals = [torch.zeros_like(states, dtype=torch.float32) for states in (query, key, value)]
        query_grad, key_grad, value_grad = _by_head(*totals)
        for block in ctx.blocks:
            queries, keys = block
            inputs = q[:, :, queries], k[:, :, keys], v[:, :, keys], attended[:, :, queries], logsumexp[:, :, queries]
            dq, dk, dv = _backward(output_grad[:, :, queries], *inputs, 0.0, block.is_causal, scale=ctx.scale)
            query_grad[:, :, queries].add_(dq)
            key_grad[:, 0, keys].add_(dk.sum(1))
            value_grad[:, 0, keys].add_(dv.sum(1))
        of_sinks = None if sinks is None else sinks_gradient(gradient, result, logsumexp.flatten(0, 1).T, sinks)
        return *(total.to(query.dtype) for total in totals), None, None, of_sinks
