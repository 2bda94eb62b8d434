"""Attention in blocks with torch's fused CPU kernel, which reads shared keys where they lie and needs no mask.

Each block is a run of queries against a run of keys. Its log-sum-exp says how much of each query's attention it holds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Block(NamedTuple):
    queries: slice
    keys: slice

    @property
    def is_causal(self) -> bool:
        return self.queries == self.keys


class Partial(NamedTuple):
    """Attention over some of the keys: [..., queries, width], and the log of its weights' sum, [..., queries]."""

    attended: Tensor
    mass: Tensor

    @staticmethod
    def of(query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> "Partial":
        """The kernel takes it for granted that the last dimensions are contiguous."""
        return Partial(*_forward(query, key, value, scale=scale, **masking))

    def joined(self, other: "Partial") -> Tensor:
        return self.attended.float().lerp(other.attended.float(), (other.mass - self.mass).sigmoid()[..., None])


def block_attention(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
    """Takes and returns [tokens, heads, width]. The causal blocks come first, and tile the row."""
    attended: Tensor = _BlockAttention.apply(query, key, value, blocks, scale)  # type: ignore[no-untyped-call]
    return attended


def _by_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """[key heads, queries of each, tokens, width]. The kernel's backward pass gives a thread a whole key head."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    shared = (states[:, :, None].expand(-1, -1, grouped.shape[2], -1) for states in (key, value))
    return [states.permute(1, 2, 0, 3) for states in (grouped, *shared)]


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
        query, key, value = (states.contiguous() for states in (query, key, value))
        result = torch.empty_like(query, dtype=torch.float32)
        (q, k, v), attended = _by_head(query, key, value), _by_head(result, key, value)[0]
        mass = attended.new_empty(attended.shape[:-1])
        for block in blocks:
            here, there = block
            part = Partial.of(q[:, :, here], k[:, :, there], v[:, :, there], scale, is_causal=block.is_causal)
            if not block.is_causal:
                earlier = Partial(attended[:, :, here], mass[:, :, here])
                part = Partial(earlier.joined(part), earlier.mass.logaddexp(part.mass))
            attended[:, :, here], mass[:, :, here] = part
        result = result.to(query.dtype)
        ctx.save_for_backward(query, key, value, result, mass)
        ctx.blocks, ctx.scale = blocks, scale
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the whole result and mass, the kernel's backward pass over a block gives that block's share."""
        query, key, value, result, mass = ctx.saved_tensors
        q, k, v = _by_head(query, key, value)
        pull, attended = (_by_head(states.contiguous(), key, value)[0] for states in (gradient, result))
        totals = [torch.zeros_like(states, dtype=torch.float32) for states in (query, key, value)]
        of_q, of_k, of_v = _by_head(*totals)
        for block in ctx.blocks:
            here, there = block
            inputs = q[:, :, here], k[:, :, there], v[:, :, there], attended[:, :, here], mass[:, :, here]
            for_q, for_k, for_v = _backward(pull[:, :, here], *inputs, 0.0, block.is_causal, scale=ctx.scale)
            of_q[:, :, here].add_(for_q)
            of_k[:, 0, there].add_(for_k.sum(1))
            of_v[:, 0, there].add_(for_v.sum(1))
        return *(total.to(query.dtype) for total in totals), None, None
