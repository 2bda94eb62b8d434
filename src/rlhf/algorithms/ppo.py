"""Proximal policy optimisation: a policy gradient whose baseline is a learnt value of each token."""

from dataclasses import replace
from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from rlhf.algorithms.base import Algorithm, Requirements, RunContext, TrainedModel, Training, TrainingStart
from rlhf.algorithms.companions import companion, outputs
from rlhf.algorithms.policy_gradient import PolicyGradientSettings, Share
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import Heads, LanguageModelSpec
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.objectives.values import ValueRegression
from rlhf.rollout.source import RolloutSource
from rlhf.settings import Settings


class CriticSettings(Settings):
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
        return companion("algorithm.critic", self.path, self.revision, policy, policy.settings)


class PPOSettings(PolicyGradientSettings):
    gae_lambda: Share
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

    def method(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        method = super().method(context, start)
        assert isinstance(method.objective, PolicyGradient)
        regression = ValueRegression(self.critic.clip, method.objective.reduction)
        if self.critic.shared:
            objective = replace(method.objective, value_head=regression, value_coef=self.critic.coef)
            return replace(method, objective=objective)
        files = context.ranks.each(lambda: self.critic.find(context.pretrained))
        spec = LanguageModelSpec(files, context.seed, context.passes.context_parallel, heads="values")
        if context.hosts.is_apart("critic"):
            training = Training(regression, self.critic.lr, self.update_epochs, self.mini_batches)
            apart = context.elsewhere("critic", spec, training)
            method, values = replace(method, apart={"critic": apart}), apart.annotator(1.0, old_values="values")
        else:
            critic = context.strategy.train(spec)
            method = replace(method, others={"critic": TrainedModel(critic, regression, self.critic.lr)})
            values = outputs(context, critic, 1.0, old_values="values")
        return replace(method, annotators=[values, *method.annotators], idle_steps=self.critic.warmup_steps)
