"""Log-probs and entropy from hidden states, one slice of the vocabulary at a time.

Slicing the vocabulary rather than the tokens means that the head's weight is read once a pass and each row of its
gradient is written once, so there is no [vocabulary, hidden] accumulator.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits held at once: a slice should fit a CPU's cache, and be large enough to fill a GPU.
CPU_SLICE_ELEMENTS = 1 << 20
GPU_SLICE_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its head's matrix: scale, then soft cap."""

    scale: float = 1.0
    softcap: float | None = None

    def apply_(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)

    def slope(self, transformed: Tensor, temperature: float) -> Tensor | float:
        """The derivative of `apply_`, from its result."""
        if self.softcap is None:
            return self.scale / temperature
        return (1 - (transformed * (temperature / self.softcap)).square_()).mul_(self.scale / temperature)


IDENTITY = LogitTransform()


def fused_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    transform: LogitTransform = IDENTITY,
    slice_elements: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fp32 log-prob of each target and the entropy of each distribution, both differentiable.

    `hidden` is [tokens, width] and `weight` is [vocabulary, width]. Matrix products run in autocast's type if it is
    on, and everything after them in fp32.
    """
    device = hidden.device.type
    if slice_elements is None:
        slice_elements = CPU_SLICE_ELEMENTS if device == "cpu" else GPU_SLICE_ELEMENTS
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    slicing = _Slicing(max(1, slice_elements // max(1, len(hidden))), temperature, transform)
    with torch.autocast(device, enabled=False):
        logprobs, entropy = _FusedLogprobs.apply(hidden.to(dtype), weight, bias, targets, slicing)  # type: ignore[no-untyped-call]
    return logprobs, entropy


@dataclass(frozen=True)
class _Slicing:
    width: int
    temperature: float
    transform: LogitTransform

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each slice's vocabulary range, weight rows and final logits."""
        for start in range(0, len(weight), self.width):
            span = slice(start, min(start + self.width, len(weight)))
            rows = weight[span].to(hidden.dtype)
            raw = F.linear(hidden, rows, None if bias is None else bias[span].to(hidden.dtype))
            yield span, rows, self.transform.apply_(raw.float(), self.temperature)


def _locate(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a slice, and whether it really lies there."""
    offset = targets[:, None] - span.start
    column = offset.clamp(0, span.stop - span.start - 1)
    return column, column == offset


class _FusedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, slicing: _Slicing
    ) -> tuple[Tensor, Tensor]:
        # Running sums of exp(z - peak) and exp(z - peak) * (z - peak), where peak is the largest logit z so far.
        mass = hidden.new_zeros((len(hidden), 1), dtype=torch.float32)
        moment, chosen, peak = mass.clone(), mass.clone(), None
        for span, _, logits in slicing.logits(hidden, weight, bias):
            column, inside = _locate(targets, span)
            chosen = torch.where(inside, logits.gather(1, column), chosen)
            top = logits.amax(1, keepdim=True)
            if peak is not None:
                top = torch.maximum(top, peak)
                drop = peak - top
                moment = (moment + drop * mass) * drop.exp()
                mass = mass * drop.exp()
            peak = top
            shares = logits.sub_(peak).exp()
            mass += shares.sum(1, keepdim=True)
            moment += shares.mul_(logits).sum(1, keepdim=True)
        assert peak is not None
        entropy = mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, peak + mass.log(), entropy)
        ctx.slicing = slicing
        ctx.set_materialize_grads(False)
        return (chosen - peak - mass.log()).squeeze(1), entropy.squeeze(1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normaliser, entropy = ctx.saved_tensors
        slicing: _Slicing = ctx.slicing
        upstream = torch.zeros_like(entropy) if logprob_grad is None else logprob_grad[:, None]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for span, rows, logits in slicing.logits(hidden, weight, bias):
            slope = slicing.transform.slope(logits, slicing.temperature)
            logprobs = logits.sub_(normaliser)
            pull = upstream if entropy_grad is None else upstream + entropy_grad[:, None] * (logprobs + entropy)
            column, inside = _locate(targets, span)
            grad = logprobs.exp_().mul_(-pull).scatter_add_(1, column, upstream * inside).mul_(slope)
            if bias_grad is not None:
                bias_grad[span] = grad.sum(0)
            grad = grad.to(hidden.dtype)
            hidden_grad += grad @ rows
            if weight_grad is not None:
                weight_grad[span] = grad.T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None
