"""Attention sinks on top of fused kernels that know nothing of them.

A sink is a key whose value is zero, so it only scales a query's result down. Given the scaled result and the
log-sum-exp with the sink in it, a fused kernel's backward pass returns the right gradients for the other keys.
"""

from typing import Any

import torch
import torch.nn.attention.varlen
from torch import Tensor

# The public `varlen_attn` can't be given another result for its backward pass.
_forward = torch.ops.torch_attn._varlen_attn
_backward = torch.ops.torch_attn._varlen_attn_backward


def with_sinks(attended: Tensor, logsumexp: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Adds sinks to a result of [tokens, heads, width] and to its log-sum-exp, which is [tokens, heads]."""
    return attended * (logsumexp - sinks).sigmoid()[..., None], logsumexp.logaddexp(sinks.float())


def sinks_gradient(gradient: Tensor, attended: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Returns the sinks' gradient, from that of the result and from what `with_sinks` returned."""
    return -((sinks - logsumexp).exp() * (gradient.float() * attended).sum(-1)).sum(0).to(sinks.dtype)


def varlen_with_sinks(*arguments: Any) -> Tensor:
    """Attends with torch's variable-length kernel. The arguments are those of `_VarlenWithSinks.forward`."""
    attended: Tensor = _VarlenWithSinks.apply(*arguments)  # type: ignore[no-untyped-call]
    return attended


class _VarlenWithSinks(torch.autograd.Function):
    """Causal variable-length attention with sinks. The kernel's log-sum-exp is [heads, tokens]."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        bounds: tuple[Tensor, Tensor, int, int],
        scale: float,
        window: tuple[int, int],
    ) -> Tensor:
        ctx.bounds, ctx.options = bounds, {"is_causal": True, "scale": scale, "window_size": list(window)}
        attended, logsumexp, seed = _forward(query, key, value, *bounds, **ctx.options, enable_gqa=True)
        attended, logsumexp = with_sinks(attended, logsumexp.T, sinks)
        ctx.save_for_backward(query, key, value, sinks, attended := attended.to(query.dtype), logsumexp, seed)
        return attended

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, attended, logsumexp, seed = ctx.saved_tensors
        tensors = gradient.contiguous(), query, key, value, attended, logsumexp.T.contiguous()
        gradients = _backward(*tensors, *ctx.bounds, rng_state=seed, **ctx.options)
        return *gradients, sinks_gradient(gradient, attended, logsumexp, sinks), None, None, None
