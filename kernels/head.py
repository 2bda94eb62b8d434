"""A language model's head, and the work on one slice of its vocabulary that each backend of `logprobs` provides."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .matmul import linear_fp32


@dataclass(frozen=True)
class LogitTransform:
    """What a model does after its head's matrix: scale, then soft cap."""

    scale: float = 1.0
    softcap: float | None = None

    def tempered(self, temperature: float) -> "LogitTransform":
        """This, followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, None if self.softcap is None else self.softcap / temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The derivative of `apply_`, from its result."""
        return self.scale if self.softcap is None else (1 - (transformed / self.softcap).square_()).mul_(self.scale)


IDENTITY = LogitTransform()


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform


class Slice(NamedTuple):
    span: slice
    rows: Tensor
    bias: Tensor | None


class Totals(NamedTuple):
    """[tokens] each: the largest logit z, the sums of exp(z - peak) and of that times (z - peak), the target's z."""

    peak: Tensor
    mass: Tensor
    moment: Tensor
    chosen: Tensor


class Pulls(NamedTuple):
    """[tokens] each: what the forward pass found, and the gradients of its two results."""

    normaliser: Tensor
    entropy: Tensor
    logprob_grad: Tensor
    entropy_grad: Tensor | None


@dataclass(frozen=True)
class Slicing:
    """The work on each slice's logits, in torch. Another backend overrides `totals` and `logit_gradient`."""

    width: int
    transform: LogitTransform

    def slices(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Iterator[Slice]:
        for start in range(0, len(weight), self.width):
            span = slice(start, min(start + self.width, len(weight)))
            yield Slice(span, weight[span].to(dtype), None if bias is None else bias[span])

    def totals(self, hidden: Tensor, slices: Iterator[Slice], targets: Tensor) -> Totals:
        mass = hidden.new_zeros((len(hidden), 1), dtype=torch.float32)
        moment, chosen, peak = mass.clone(), mass.clone(), None
        for part in slices:
            logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
            column, inside = locate(targets, part.span)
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
        return Totals(*(total.squeeze(1) for total in (peak, mass, moment, chosen)))

    def logit_gradient(self, hidden: Tensor, part: Slice, targets: Tensor, pulls: Pulls) -> Tensor:
        """[tokens, slice], of the logits before their transform."""
        logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
        slope = self.transform.slope(logits)
        logprobs = logits.sub_(pulls.normaliser[:, None])
        pull = upstream = pulls.logprob_grad[:, None]
        if pulls.entropy_grad is not None:
            pull = upstream + pulls.entropy_grad[:, None] * (logprobs + pulls.entropy[:, None])
        column, inside = locate(targets, part.span)
        return logprobs.exp_().mul_(-pull).scatter_add_(1, column, upstream * inside).mul_(slope)


def locate(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a slice, and whether it really lies there."""
    offset = targets[:, None] - span.start
    column = offset.clamp(0, span.stop - span.start - 1)
    return column, column == offset
