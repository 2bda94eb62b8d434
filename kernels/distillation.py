"""The cross-entropy from a teacher's distribution to a student's, one slice of both vocabularies at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .head import BackwardInputs, Head, SliceKernel, SoftmaxStats, VocabSlice, target_columns
from .logprobs import fused_logprobs
from .matmul import linear_fp32


def fused_distillation(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    teacher_hidden: Tensor,
    teacher: Head,
    slice_elements: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns each target's log-prob under the student, and the cross-entropy from the teacher at each position.

    `teacher_hidden` is the input of the teacher's head. The teacher's distribution is taken over the student's
    vocabulary, which may be the start of its own.
    """
    slice_kernel = partial(_DistillationKernel, teacher_hidden=teacher_hidden.to(teacher.weight.dtype), teacher=teacher)
    return fused_logprobs(
        hidden,
        head.weight,
        head.bias,
        targets,
        transform=head.transform,
        slice_elements=slice_elements,
        slice_kernel=slice_kernel,
    )


@dataclass(frozen=True)
class _DistillationKernel(SliceKernel):
    """Makes `fused_logprobs` return the cross-entropy from a teacher in place of the entropy.

    Entropy is the log-sum-exp less the mean logit. With the mean taken under the teacher, it is the cross-entropy.
    """

    teacher_hidden: Tensor
    teacher: Head
    _kept: dict[str, Tensor] = field(default_factory=dict)

    def _teacher_logits(self, span: slice) -> Tensor:
        weight, bias, transform = self.teacher
        return transform.apply_(linear_fp32(self.teacher_hidden, weight[span], None if bias is None else bias[span]))

    def softmax_stats(self, hidden: Tensor, slices: Iterator[VocabSlice], targets: Tensor) -> SoftmaxStats:
        normaliser = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        teacher_normaliser, mean, chosen = (
            normaliser.clone(),
            torch.zeros_like(normaliser),
            torch.zeros_like(normaliser),
        )
        for part in slices:
            logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
            column, inside = target_columns(targets, part.span)
            chosen = torch.where(inside[:, 0], logits.gather(1, column)[:, 0], chosen)
            normaliser = torch.logaddexp(normaliser, logits.logsumexp(1))
            teacher_scores = self._teacher_logits(part.span)
            earlier, teacher_normaliser = (
                teacher_normaliser,
                torch.logaddexp(teacher_normaliser, teacher_scores.logsumexp(1)),
            )
            mean = mean * (earlier - teacher_normaliser).exp() + teacher_scores.sub_(
                teacher_normaliser[:, None]
            ).exp_().mul_(logits).sum(1)
        self._kept["normaliser"] = teacher_normaliser
        return SoftmaxStats(normaliser, torch.ones_like(mean), mean - normaliser, chosen)

    def logit_gradient(self, hidden: Tensor, part: VocabSlice, targets: Tensor, saved: BackwardInputs) -> Tensor:
        logits = self.transform.apply_(linear_fp32(hidden, part.rows, part.bias))
        slope, hard = self.transform.slope(logits), saved.logprob_grad[:, None]
        soft = torch.zeros_like(hard) if saved.entropy_grad is None else saved.entropy_grad[:, None]
        teacher_scores = self._teacher_logits(part.span).sub_(self._kept["normaliser"][:, None]).exp_()
        gradient = logits.sub_(saved.normaliser[:, None]).exp_().mul_(soft - hard).sub_(teacher_scores.mul_(soft))
        column, inside = target_columns(targets, part.span)
        return gradient.scatter_add_(1, column, hard * inside).mul_(slope)
