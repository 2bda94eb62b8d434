"""Computes log-probs and entropy from hidden states, one slice of the vocabulary at a time, without whole logits.

Slicing the vocabulary rather than the tokens means that the head's weight is read once a pass and each row of its
gradient is written once, so there is no [vocabulary, hidden] accumulator.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .head import IDENTITY, BackwardInputs, LogitTransform, SliceKernel
from .logprobs_c import CSliceKernel
from .matmul import add_product_, compute_dtype, write_product_

# Logits held at once: a slice should fit a CPU's cache, and be large enough to fill a GPU.
CPU_SLICE_ELEMENTS = 1 << 20
GPU_SLICE_ELEMENTS = 1 << 26
# A GPU's slices are whole tiles, and their rows of the weight are a copy.
_GPU_TILE, _GPU_WIDEST = 256, 1 << 14
_IN_PLACE = "rlhf_accumulates_in_place"


def fused_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    transform: LogitTransform = IDENTITY,
    slice_elements: int | None = None,
    backend: str = "torch",
    slice_kernel: Callable[[int, LogitTransform], SliceKernel] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the fp32 log-prob of each target and the entropy of each distribution, both differentiable.

    `hidden` is [tokens, width] and `weight` is [vocabulary, width]. Matrix products run in autocast's type if it is on,
    and everything after them in fp32.
    """
    device, dtype = hidden.device.type, compute_dtype(weight)
    if backend == "triton" and len(hidden):
        from .logprobs_triton import TritonSliceKernel as slice_kernel
    elif backend == "c":
        slice_kernel = slice_kernel or CSliceKernel
    kernel = (slice_kernel or SliceKernel)(_slice_width(hidden, slice_elements), transform.tempered(temperature))
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        logprobs, entropy = _FusedLogprobs.apply(hidden.to(dtype), weight, bias, targets, kernel)  # type: ignore[no-untyped-call]
        if backend == "liger" and len(hidden):
            from .liger import logprobs as liger_logprobs

            logprobs = liger_logprobs(hidden, weight, bias, targets, kernel.transform, dtype)
    return logprobs, entropy


def accumulate_in_place(weight: Tensor) -> None:
    """Lets the fused head add to this fp32 weight's `grad` itself, which saves a temporary of that size in every pass.

    Hooks on the weight's gradient, and `torch.autograd.grad`, then miss the head's part of it.
    """
    vars(weight)[_IN_PLACE] = True


def _slice_width(hidden: Tensor, elements: int | None) -> int:
    """Returns how many token ids a slice holds, so that its logits have about `elements` elements."""
    tokens = max(1, len(hidden))
    if elements is not None or hidden.is_cpu:
        return max(1, (elements or CPU_SLICE_ELEMENTS) // tokens)
    return min(_GPU_WIDEST, max(1, GPU_SLICE_ELEMENTS // tokens // _GPU_TILE) * _GPU_TILE)


class _FusedLogprobs(torch.autograd.Function):
    """Keeps no logits for the backward pass, which computes each slice's again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, slice_kernel: SliceKernel
    ) -> tuple[Tensor, Tensor]:
        peak, mass, moment, chosen = slice_kernel.softmax_stats(
            hidden, slice_kernel.slices(weight, bias, hidden.dtype), targets
        )
        entropy = mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, peak + mass.log(), entropy)
        ctx.slice_kernel = slice_kernel
        ctx.set_materialize_grads(False)
        return chosen - peak - mass.log(), entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if logprob_grad is None and entropy_grad is None:
            return None, None, None, None, None
        hidden, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        slice_kernel: SliceKernel = ctx.slice_kernel
        saved = BackwardInputs(
            normaliser, entropy, torch.zeros_like(entropy) if logprob_grad is None else logprob_grad, entropy_grad
        )
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        accumulated = None
        if ctx.needs_input_grad[1] and _IN_PLACE in vars(weight):
            accumulated = weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] and accumulated is None else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for part in slice_kernel.slices(weight, bias, hidden.dtype):
            grad = slice_kernel.logit_gradient(hidden, part, targets, saved)
            if bias_grad is not None:
                bias_grad[part.span] = grad.sum(0, dtype=torch.float32)
            grad = grad.to(hidden.dtype)
            add_product_(hidden_grad, grad, part.rows)
            if accumulated is not None:
                add_product_(accumulated[part.span], grad.T, hidden)
            elif weight_grad is not None:
                write_product_(weight_grad[part.span], grad.T, hidden)
            del grad
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None
