"""`sft` and `distill`."""

from typing import Literal

from rlhf.algorithms.base import Demands, Method, Start, Supplies
from rlhf.algorithms.companions import FrozenSettings
from rlhf.algorithms.offline import OfflineSettings, expect_companion, shaped
from rlhf.algorithms.policy_gradient import Share
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.imitation import CrossEntropy, Distillation

_TEACHER = "algorithm.teacher"


class SFTSettings(OfflineSettings):
    turns: Literal["all", "last"]

    def shape(self, supplies: Supplies) -> Demonstrations:
        return shaped(Demonstrations, supplies, is_last_alone=self.turns == "last")

    def method(self, supplies: Supplies, start: Start[ExampleSource]) -> Method:
        return Method([], CrossEntropy())


class DistillSettings(SFTSettings):
    teacher: FrozenSettings
    teacher_coef: Share

    def demands(self, policy: Pretrained) -> Demands:
        return Demands({"teacher": self.teacher.find(policy, _TEACHER)})

    def shape(self, supplies: Supplies) -> Demonstrations:
        if self.teacher.path is None:
            raise UserError(f"{_TEACHER}.path must be set, to a model with the student's vocabulary.")
        expect_companion(self.teacher, supplies, _TEACHER)
        return super().shape(supplies)

    def method(self, supplies: Supplies, start: Start[ExampleSource]) -> Method:
        teacher = supplies.strategy.freeze(self.teacher.blueprint(supplies, _TEACHER))
        return Method([], Distillation(teacher, self.teacher_coef))
