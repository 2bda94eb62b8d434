"""RMSNorm, RoPE and SwiGLU for a CPU, each as one compiled loop. Unusual inputs go to `layers_cpu`."""

from typing import Any

import torch
from torch import Tensor

from . import layers_cpu
from .c_compiler import DTYPES, kernel
from .layers_cpu import apply

_NORM_BLOCK = 32  # rows whose gradients of the weight are summed by one thread


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Normalises, and multiplies by `offset + weight`. The result is fp32, as value heads and some routers need."""
    if weight.shape != states.shape[-1:] or not states.is_cpu:
        return layers_cpu.rms_norm(states, weight, epsilon, offset)
    scale = weight.float() + offset if offset else weight.float().contiguous()
    return apply(_RMSNorm, states.float().contiguous(), scale, float(epsilon))


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Applies RoPE to [rows, heads, tokens, width]. `cos` and `sin` follow the position ids, and may be narrower."""
    if cos.shape != sin.shape or cos.requires_grad or not (_is_one_row(query, cos) and _is_one_row(key, cos)):
        return layers_cpu.rotary(query, key, cos, sin)
    cos, sin = cos.float().contiguous(), sin.float().contiguous()
    return apply(_Rotary, query, cos, sin, False), apply(_Rotary, key, cos, sin, False)


def _is_one_row(states: Tensor, cos: Tensor) -> bool:
    """Tells whether the states are a single row, as a packed one is, with an angle for each of its tokens."""
    shape, angles = states.shape, cos.shape
    fits = len(shape) == 4 and shape[0] == 1 and angles[:-1] == (1, shape[2]) and angles[2] <= shape[3]
    return fits and states.is_cpu and states.dtype in DTYPES


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up."""
    if gate.dtype != up.dtype or gate.dtype not in DTYPES or gate.shape != up.shape or not gate.is_cpu:
        return layers_cpu.swiglu(gate, up)
    return apply(_SwiGLU, gate, up)


def _unit_stride(states: Tensor) -> Tensor:
    return states if states.stride(-1) == 1 else states.contiguous()


class _RMSNorm(torch.autograd.Function):
    """RMSNorm of contiguous fp32 states, which keeps only its inputs."""

    @staticmethod
    def forward(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, width = torch.empty_like(states), states.shape[-1]
        fields = states, weight, result, width, epsilon
        kernel("layers.c", "rms_norm", torch.float32)(states.numel() // width, width, fields)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.epsilon = inputs[2]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        rows, width = states.numel() // len(weight), len(weight)
        states_grad, weight_grads = torch.empty_like(states), weight.new_zeros(-(-rows // _NORM_BLOCK), width)
        fields = states, weight, gradient.contiguous(), states_grad, weight_grads, rows, _NORM_BLOCK, width, ctx.epsilon
        kernel("layers.c", "rms_norm_backward", torch.float32)(len(weight_grads), _NORM_BLOCK * width, fields)
        return states_grad, weight_grads.sum(0), None


class _Rotary(torch.autograd.Function):
    """RoPE of one row, whose result lies token by token in memory, as attention reads it."""

    @staticmethod
    def forward(states: Tensor, cos: Tensor, sin: Tensor, is_transposed: bool) -> Tensor:
        (_, heads, tokens, width), states = states.shape, _unit_stride(states)
        result = states.new_empty_strided(states.shape, (tokens * heads * width, width, heads * width, 1))
        fields = states, cos, sin, result, heads, width, cos.shape[2] // 2, *states.stride()[1:3], is_transposed
        kernel("layers.c", "rotary", states.dtype)(tokens, heads * width, fields)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _Rotary.forward(gradient, cos, sin, is_transposed=True), None, None, None


class _SwiGLU(torch.autograd.Function):
    """SwiGLU that keeps only its inputs."""

    @staticmethod
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        result, width = gate.new_empty(gate.shape), gate.shape[-1]
        gate, up = _unit_stride(gate.reshape(-1, width)), _unit_stride(up.reshape(-1, width))
        fields = gate, up, result, width, gate.stride(0), up.stride(0)
        kernel("layers.c", "swiglu", gate.dtype)(gate.shape[0], width, fields)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs = [each.contiguous() for each in (*ctx.saved_tensors, gradient)]
        gate_grad, up_grad = gradient.new_empty(gradient.shape), gradient.new_empty(gradient.shape)
        kernel("layers.c", "swiglu_backward", gradient.dtype)(gradient.numel(), 1, [*inputs, gate_grad, up_grad])
        return gate_grad, up_grad
