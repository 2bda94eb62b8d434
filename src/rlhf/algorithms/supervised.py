"""`sft` and `distill`."""

from typing import Literal

from rlhf.algorithms.base import Algorithm, Requirements, RunContext, TrainingStart
from rlhf.algorithms.companions import FrozenSettings
from rlhf.algorithms.offline import OfflineSettings, expect_companion, shaped
from rlhf.algorithms.policy_gradient import Share
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.supervised import CrossEntropy, Distillation

_TEACHER = "algorithm.teacher"


class SFTSettings(OfflineSettings):
    turns: Literal["all", "last"]

    def shape(self, context: RunContext) -> Demonstrations:
        return shaped(Demonstrations, context, last_turn_only=self.turns == "last")

    def method(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], CrossEntropy())


class DistillSettings(SFTSettings):
    teacher: FrozenSettings
    teacher_coef: Share

    def requirements(self, policy: Pretrained) -> Requirements:
        return Requirements({"teacher": self.teacher.find(policy, _TEACHER)})

    def shape(self, context: RunContext) -> Demonstrations:
        if self.teacher.path is None:
            raise UserError(f"{_TEACHER}.path must be set, to a model with the student's vocabulary.")
        expect_companion(self.teacher, context, _TEACHER)
        return super().shape(context)

    def method(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        teacher = context.strategy.freeze(self.teacher.spec(context, _TEACHER))
        return Algorithm([], Distillation(teacher, self.teacher_coef))
