"""The cross-entropy from a teacher's distribution to a student's, one slice of both vocabularies at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .head import Head, Pulls, Slice, Slicing, Totals, locate
from .logprobs import fused_logprobs
from .matmul import linear_fp32


def fused_distillation(
    hidden: Tensor, head: Head, targets: Tensor, taught: Tensor, teacher: Head, slice_elements: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob, and each place's cross-entropy. `taught` is the input of the teacher's head.

    The teacher's distribution is over the student's vocabulary, which may be the start of its own.
    """
    slicing = partial(_TaughtSlicing, taught=taught.to(teacher.weight.dtype), teacher=teacher)
    return fused_logprobs(
        hidden,
        head.weight,
        head.bias,
        targets,
        transform=head.transform,
        slice_elements=slice_elements,
        slicing=slicing,
    )


@dataclass(frozen=True)
class _TaughtSlicing(Slicing):
    """Entropy is the normaliser less the mean logit. With the teacher's mean it is the cross-entropy."""

    taught: Tensor
    teacher: Head
    _kept: dict[str, Tensor] = field(default_factory=dict)

    def _teachers_logits(self, span: slice) -> Tensor:
        weight, bias, transform = self.teacher
        return transform.apply_(linear_fp32(self.taught, weight[span], None if bias is None else bias[span]))

    def totals(self, hidden: Tensor, slices: Iterator[Slice], targets: Tensor) -> Totals:
        normaliser = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        teachers, mean, chosen = normaliser.clone(), torch.zeros_like(normaliser), torch.zeros_like(normaliser)
        for part in slices:
            logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
            column, inside = locate(targets, part.span)
            chosen = torch.where(inside[:, 0], logits.gather(1, column)[:, 0], chosen)
            normaliser = torch.logaddexp(normaliser, logits.logsumexp(1))
            theirs = self._teachers_logits(part.span)
            earlier, teachers = teachers, torch.logaddexp(teachers, theirs.logsumexp(1))
            mean = mean * (earlier - teachers).exp() + theirs.sub_(teachers[:, None]).exp_().mul_(logits).sum(1)
        self._kept["normaliser"] = teachers
        return Totals(normaliser, torch.ones_like(mean), mean - normaliser, chosen)

    def logit_gradient(self, hidden: Tensor, part: Slice, targets: Tensor, pulls: Pulls) -> Tensor:
        logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
        slope, hard = self.transform.slope(logits), pulls.logprob_grad[:, None]
        soft = torch.zeros_like(hard) if pulls.entropy_grad is None else pulls.entropy_grad[:, None]
        theirs = self._teachers_logits(part.span).sub_(self._kept["normaliser"][:, None]).exp_()
        gradient = logits.sub_(pulls.normaliser[:, None]).exp_().mul_(soft - hard).sub_(theirs.mul_(soft))
        column, inside = locate(targets, part.span)
        return gradient.scatter_add_(1, column, hard * inside).mul_(slope)
