"""On-policy distillation: the student samples, and a teacher grades each of its tokens."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat

from rlhf.algorithms.base import Algorithm, Requirements, RunContext, TrainingStart
from rlhf.algorithms.extra_models import TEACHER, FrozenSettings
from rlhf.algorithms.policy_gradient import PolicyGradientSettings
from rlhf.annotators.advantages import TeacherAdvantages, TeacherKL
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.advantages import ADVANTAGES
from rlhf.rollout.source import RolloutSource


class OnPolicyDistillSettings(PolicyGradientSettings):
    """`algorithm=on_policy_distill` lowers the KL from student to teacher on the student's samples (arXiv:2306.13649).

    It is GRPO whose advantages also hold the teacher's log-prob less the student's, and which needs no reward.
    """

    learns_without_reward: ClassVar[bool] = True

    teacher: FrozenSettings
    teacher_coef: PositiveFloat

    @property
    def roles(self) -> list[str]:
        return [*super().roles, "teacher"]

    def requirements(self, policy: Pretrained) -> Requirements:
        own = super().requirements(policy)
        return replace(own, frozen={**own.frozen, "teacher": self.teacher.find(policy, TEACHER)})

    def source(self, context: RunContext) -> RolloutSource:
        if self.teacher.path is None:
            raise UserError(f"{TEACHER}.path must be set, to a model with the student's vocabulary.")
        of_rewards = {
            "resample_rounds": self.resample_rounds,
            "kl.placement": self.kl.coef and self.kl.placement == "reward",
            "advantage": self.advantage not in ADVANTAGES,
        }
        if not context.rewards and (unused := [key for key, is_set in of_rewards.items() if is_set]):
            raise UserError(f"algorithm.{unused[0]} acts on the rewards, and there are none. Drop it, or add a reward.")
        return super().source(context)

    def build(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        algorithm, temperature = super().build(context, start), context.generator.temperature
        model = context.frozen_model("teacher", self.teacher.spec(context, TEACHER))
        teacher = ModelOutputs(model, {"teacher_logprobs": "logprobs"}, context.progress, temperature)
        divergence = TeacherKL(context.ranks)
        start.source.eval_annotators = [self._old_outputs(context, start.policy), teacher, divergence]
        advantages = TeacherAdvantages(self.teacher_coef)
        return replace(algorithm, annotators=[*algorithm.annotators, teacher, advantages, divergence])
