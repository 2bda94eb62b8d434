"""Supervised fine-tuning, and distillation from a teacher on the same data."""

from typing import Literal

from rlhf.algorithms.base import Algorithm, Requirements, RunContext, TrainingStart
from rlhf.algorithms.extra_models import TEACHER, FrozenSettings
from rlhf.algorithms.offline import OfflineSettings, build_shape, expect_rows_to_fit
from rlhf.algorithms.policy_gradient import UnitInterval
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.supervised import CrossEntropy, Distillation


class SFTSettings(OfflineSettings):
    """`algorithm=sft` learns the assistant's turns of demonstrations, by cross-entropy."""

    turns: Literal["all", "last"]

    def shape(self, context: RunContext) -> Demonstrations:
        return build_shape(Demonstrations, context, last_turn_only=self.turns == "last")

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], CrossEntropy())


class DistillSettings(SFTSettings):
    """`algorithm=distill` mixes SFT's loss with one towards a teacher's distribution (arXiv:1503.02531)."""

    teacher: FrozenSettings
    teacher_coef: UnitInterval

    def requirements(self, policy: Pretrained) -> Requirements:
        return Requirements({"teacher": self.teacher.find(policy, TEACHER)})

    def shape(self, context: RunContext) -> Demonstrations:
        if self.teacher.path is None:
            raise UserError(f"{TEACHER}.path must be set, to a model with the student's vocabulary.")
        expect_rows_to_fit(self.teacher, context, TEACHER)
        return super().shape(context)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        teacher = context.strategy.freeze(self.teacher.spec(context, TEACHER))
        return Algorithm([], Distillation(teacher, self.teacher_coef), models_in_objective=[teacher])
