"""The loss of predicting given tokens, and of predicting a teacher's distribution over them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlhf.errors import UserError
from rlhf.kernels.distillation import fused_distillation
from rlhf.kernels.head import Head
from rlhf.kernels.matmul import compute_dtype
from rlhf.objectives.reductions import BaseObjective
from rlhf.protocols import ParallelModel
from rlhf.types import PackedBatch, Sum


class CrossEntropy(BaseObjective):
    """The objective of supervised fine-tuning: the mean negative log-prob of the trained tokens."""

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, 1.0)
        return {"loss": Sum(-scores.logprobs.sum(), "tokens"), "entropy": Sum(scores.entropy.sum(), "tokens")}


@dataclass(frozen=True)
class Distillation(BaseObjective):
    """Mixes the cross-entropy on the data's tokens with that on a teacher's distribution, which has weight `coef`."""

    teacher: ParallelModel
    coef: float

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        """Runs the teacher and then the student, and compares their heads without holding the full logits.

        A sharded head is whole only inside its model's pass, so the teacher's is copied out for the student's.
        """
        teacher_outputs: list[tuple[Tensor, Head]] = []

        def capture_teacher(states: Tensor, head: Head, _: Tensor) -> tuple[Tensor, Tensor]:
            weight = head.weight.to(compute_dtype(head.weight), copy=True)
            teacher_outputs.append(
                (states, Head(weight, None if head.bias is None else head.bias.clone(), head.transform))
            )
            return states.new_zeros(len(states)), states.new_zeros(len(states))

        def distil(states: Tensor, head: Head, targets: Tensor) -> tuple[Tensor, Tensor]:
            return fused_distillation(states, head, targets, *teacher_outputs.pop())

        with torch.no_grad():
            self.teacher(replace(batch, read_head=capture_teacher), 1.0)
        scores = policy(replace(batch, read_head=distil), 1.0) if teacher_outputs else None
        if scores is None or teacher_outputs:
            raise UserError(
                f"{'model' if teacher_outputs else 'algorithm.teacher'}.path: algorithm=distill reads a model's head "
                "as a linear layer, and this one does more. Give another model, or choose algorithm=sft."
            )
        hard, soft = -scores.logprobs.sum(), scores.entropy.sum()
        return {
            "loss": Sum((1 - self.coef) * hard + self.coef * soft, "tokens"),
            "data_loss": Sum(hard, "tokens"),
            "teacher_loss": Sum(soft, "tokens"),
        }
