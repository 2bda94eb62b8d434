"""Linear layers, RMSNorm, RoPE and SwiGLU for a CPU.

They pass over memory less often than the models' own code, and keep only their inputs for the backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .matmul import compute_dtype, prefers_onednn, product


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear`, through oneDNN where that is faster."""
    if compute_dtype(weight) != torch.float32 or not prefers_onednn(weight):
        return F.linear(states, weight, bias)
    return apply(_Linear, states, weight, bias)


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Normalises the last dimension, and multiplies by `offset + weight`."""
    return apply(_RMSNorm, states.float(), weight.float() + offset if offset else weight, epsilon)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Applies RoPE to [rows, heads, tokens, width]. `cos` and `sin` follow the position ids, and may be narrower."""
    first, second = sin[:, None].chunk(2, dim=-1)
    cos, signed = cos[:, None], torch.cat([-first, second], dim=-1)
    return _rotated(query, cos, signed), _rotated(key, cos, signed)


def _rotated(states: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    if (width := cos.shape[-1]) < states.shape[-1]:
        return torch.cat([_rotated(states[..., :width], cos, signed_sin), states[..., width:]], dim=-1)
    return torch.addcmul(states * cos, states.roll(width // 2, -1), signed_sin)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up."""
    return apply(_SwiGLU, gate, up)


def apply(function: Any, *inputs: Any) -> Tensor:
    """Calls an autograd function, but skips autograd if it is off: in decoding that would take longer than the work."""
    result: Tensor = function.apply(*inputs) if torch.is_grad_enabled() else function.forward(*inputs)
    return result


def _rows(states: Tensor) -> Tensor:
    return states.reshape(-1, states.shape[-1])


class _Linear(torch.autograd.Function):
    """A linear layer whose output and gradients are multiplied through oneDNN."""

    @staticmethod
    def forward(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return product(states, weight, bias).detach()  # autograd lets nobody edit a view that is made here

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0] if ctx.needs_input_grad[1] else None, inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, _rows(gradient)
        return (
            product(gradient, weight.T) if needs[0] else None,
            product(rows.T, _rows(states).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def _inverse_rms(states: Tensor, epsilon: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return norm.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """RMSNorm that computes the normalised states again in the backward pass, instead of keeping them."""

    @staticmethod
    def forward(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return (states * _inverse_rms(states, epsilon)).mul_(weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.epsilon = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        inverse = _inverse_rms(states, ctx.epsilon)
        normed = states * inverse
        scaled_grad = gradient * normed
        along = (scaled_grad @ weight.float())[..., None] / -len(weight)
        return normed.mul_(along).addcmul_(gradient, weight).mul_(inverse), _rows(scaled_grad).sum(0), None


class _SwiGLU(torch.autograd.Function):
    """SwiGLU that computes silu(gate) again in the backward pass, instead of keeping it."""

    @staticmethod
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate).mul_(up)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        scaled_grad = gradient * up
        return torch.ops.aten.silu_backward(scaled_grad, gate, grad_input=scaled_grad), F.silu(gate).mul_(gradient)
