"""Proximal policy optimisation: a policy gradient whose baseline is a learnt value of each token."""

from dataclasses import replace
from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from rlhf.algorithms.base import Algorithm, Requirements, RunContext, TrainingStart
from rlhf.algorithms.extra_models import find_model
from rlhf.algorithms.policy_gradient import PolicyGradientSettings, UnitInterval
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import Heads, LanguageModelSpec
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.objectives.values import ValueRegression
from rlhf.rollout.source import RolloutSource
from rlhf.settings import Settings


class CriticSettings(Settings):
    """The `algorithm.critic` keys. A `shared` critic is a second head on the policy, and not a model of its own."""

    shared: bool
    path: str | None
    revision: str | None
    lr: NonNegativeFloat
    warmup_steps: NonNegativeInt
    clip: PositiveFloat | None
    coef: PositiveFloat

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.shared and (given := [key for key in ("path", "revision", "warmup_steps") if getattr(self, key)]):
            raise UserError(
                f"algorithm.critic.{given[0]} needs a critic that is a model of its own. Drop it, or set "
                "algorithm.critic.shared=false."
            )
        return self

    def find(self, policy: Pretrained) -> Pretrained:
        return find_model("algorithm.critic", self.path, self.revision, policy, policy.settings)


class PPOSettings(PolicyGradientSettings):
    """The `algorithm` keys of PPO (arXiv:1707.06347), which adds a critic and GAE to those of GRPO."""

    gae_lambda: UnitInterval
    critic: CriticSettings

    @property
    def heads(self) -> Heads:
        return "both" if self.critic.shared else "tokens"

    @property
    def roles(self) -> list[str]:
        return super().roles + ["critic"] * (not self.critic.shared)

    @property
    def _gae_lambda(self) -> float:
        return self.gae_lambda

    def requirements(self, policy: Pretrained) -> Requirements:
        trained = {} if self.critic.shared else {"critic": self.critic.find(policy)}
        return replace(super().requirements(policy), trained=trained)

    def build(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        algorithm = super().build(context, start)
        assert isinstance(algorithm.objective, PolicyGradient)
        regression = ValueRegression(self.critic.clip, algorithm.objective.reduction)
        if self.critic.shared:
            objective = replace(algorithm.objective, value_head=regression, value_coef=self.critic.coef)
            return replace(algorithm, objective=objective)
        files = context.ranks.each(lambda: self.critic.find(context.pretrained))
        spec = LanguageModelSpec(files, context.seed, heads="values")
        value_learning = Algorithm([], regression, self.update_epochs, self.mini_batches)
        critic = context.trained_model("critic", spec, value_learning, self.critic.lr)
        return replace(
            algorithm,
            annotators=[ModelOutputs(critic, {"old_values": "values"}, context.progress), *algorithm.annotators],
            trained_models={"critic": critic},
            idle_steps=self.critic.warmup_steps,
        )
