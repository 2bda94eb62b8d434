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
    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        scores = policy(batch, 1.0)
        return {"loss": Sum(-scores.logprobs.sum(), "tokens"), "entropy": Sum(scores.entropy.sum(), "tokens")}


@dataclass(frozen=True)
class Distillation(BaseObjective):
    teacher: ParallelModel
    coef: float

    def __call__(self, policy: ParallelModel, batch: PackedBatch) -> dict[str, Sum]:
        """A sharded head is whole only inside its model's pass, so the teacher's is copied out for the student's."""
        lessons: list[tuple[Tensor, Head]] = []

        def listen(states: Tensor, head: Head, _: Tensor) -> tuple[Tensor, Tensor]:
            weight = head.weight.to(compute_dtype(head.weight), copy=True)
            lessons.append((states, Head(weight, None if head.bias is None else head.bias.clone(), head.transform)))
            return states.new_zeros(len(states)), states.new_zeros(len(states))

        def learn(states: Tensor, head: Head, targets: Tensor) -> tuple[Tensor, Tensor]:
            return fused_distillation(states, head, targets, *lessons.pop())

        with torch.no_grad():
            self.teacher(replace(batch, read_head=listen), 1.0)
        scores = policy(replace(batch, read_head=learn), 1.0) if lessons else None
        if scores is None or lessons:
            raise UserError(
                f"{'model' if lessons else 'algorithm.teacher'}.path: algorithm=distill reads a model's head as a "
                "linear layer, and this one does more. Give another model, or choose algorithm=sft."
            )
        hard, soft = -scores.logprobs.sum(), scores.entropy.sum()
        return {
            "loss": Sum((1 - self.coef) * hard + self.coef * soft, "tokens"),
            "data_loss": Sum(hard, "tokens"),
            "teacher_loss": Sum(soft, "tokens"),
        }
