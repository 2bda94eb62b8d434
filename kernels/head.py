"""A language model's head, and the work on one slice of its vocabulary that each backend of `logprobs` provides."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .matmul import linear_fp32


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head's matrix: it scales them, and then applies a soft cap."""

    scale: float = 1.0
    softcap: float | None = None

    def tempered(self, temperature: float) -> "LogitTransform":
        """Returns this transform followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, None if self.softcap is None else self.softcap / temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """Returns the derivative of `apply_`, given its result."""
        return self.scale if self.softcap is None else (1 - (transformed / self.softcap).square_()).mul_(self.scale)


IDENTITY = LogitTransform()


class Head(NamedTuple):
    """Everything that turns hidden states into logits."""

    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform


class VocabSlice(NamedTuple):
    """A range of token ids, with their rows of the head's weight and their part of its bias."""

    span: slice
    rows: Tensor
    bias: Tensor | None


class SoftmaxStats(NamedTuple):
    """The running sums of an online softmax, from which log-probs and entropy follow. Each is [tokens].

    Over a token's logits z, `peak` is the largest, `mass` is the sum of exp(z - peak), `moment` is the sum of exp(z -
    peak) * (z - peak), and `chosen` is the target's logit.
    """

    peak: Tensor
    mass: Tensor
    moment: Tensor
    chosen: Tensor


class BackwardInputs(NamedTuple):
    """What the backward pass needs, [tokens] each: the log-sum-exp, the entropy, and the two results' gradients."""

    normaliser: Tensor
    entropy: Tensor
    logprob_grad: Tensor
    entropy_grad: Tensor | None


@dataclass(frozen=True)
class SliceKernel:
    """Computes the logits of one slice of the vocabulary at a time, in torch. A slice holds `width` token ids.

    Another backend overrides `softmax_stats`, for the forward pass, and `logit_gradient`, for the backward pass.
    """

    width: int
    transform: LogitTransform

    def slices(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Iterator[VocabSlice]:
        for start in range(0, len(weight), self.width):
            span = slice(start, min(start + self.width, len(weight)))
            yield VocabSlice(span, weight[span].to(dtype), None if bias is None else bias[span])

    def softmax_stats(self, hidden: Tensor, slices: Iterator[VocabSlice], targets: Tensor) -> SoftmaxStats:
        """Accumulates the softmax's sums over all slices, rescaling them whenever a larger logit appears."""
        mass = hidden.new_zeros((len(hidden), 1), dtype=torch.float32)
        moment, chosen, peak = mass.clone(), mass.clone(), None
        for part in slices:
            logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
            column, inside = target_columns(targets, part.span)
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
        return SoftmaxStats(*(total.squeeze(1) for total in (peak, mass, moment, chosen)))

    def logit_gradient(self, hidden: Tensor, part: VocabSlice, targets: Tensor, saved: BackwardInputs) -> Tensor:
        """Returns the gradient of one slice's logits before their transform, as [tokens, slice]."""
        logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
        slope = self.transform.slope(logits)
        logprobs = logits.sub_(saved.normaliser[:, None])
        factor = upstream = saved.logprob_grad[:, None]
        if saved.entropy_grad is not None:
            factor = upstream + saved.entropy_grad[:, None] * (logprobs + saved.entropy[:, None])
        column, inside = target_columns(targets, part.span)
        return logprobs.exp_().mul_(-factor).scatter_add_(1, column, upstream * inside).mul_(slope)


def target_columns(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Returns each target's column in a slice, clamped to its edges, and whether the target really lies in it."""
    offset = targets[:, None] - span.start
    column = offset.clamp(0, span.stop - span.start - 1)
    return column, column == offset
