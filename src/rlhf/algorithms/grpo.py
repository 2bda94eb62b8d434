"""Group relative policy optimisation: a response is judged against the others to the same prompt."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from rlhf.algorithms.base import AlgorithmSettings, Method, Supplies
from rlhf.algorithms.online import ReferenceSettings, rollout_source
from rlhf.errors import UserError
from rlhf.objectives.advantages import standardised
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.protocols import Annotator, Learner, Scorer, Source
from rlhf.rollout.annotators import GroupAdvantages, Logprobs
from rlhf.settings import Settings


class KLSettings(Settings):
    coef: NonNegativeFloat


class GRPOSettings(AlgorithmSettings):
    group_size: int
    update_epochs: PositiveInt
    mini_batches: PositiveInt
    clip_low: Annotated[float, Field(ge=0, le=1)]
    clip_high: NonNegativeFloat
    kl: KLSettings
    reference: ReferenceSettings

    @field_validator("group_size")
    @classmethod
    def _comparable(cls, size: int) -> int:
        if size < 2:
            raise ValueError("GRPO compares the responses to one prompt, so it needs at least 2")
        return size

    def source(self, supplies: Supplies) -> Source:
        if self.mini_batches > (responses := supplies.batch_size * self.group_size):
            raise UserError(f"algorithm.mini_batches: a step has only {responses} responses to share out. Lower it.")
        if self.kl.coef:
            self.reference.find(supplies.pretrained)
        elif self.reference.path is not None:
            raise UserError("algorithm.reference.path would go unused. Set algorithm.kl.coef above 0, or drop it.")
        return rollout_source(supplies, self.group_size)

    def method(self, supplies: Supplies, policy: Learner) -> Method:
        temperature = supplies.generator.temperature
        on_policy = self.update_epochs == self.mini_batches == 1
        objective = PolicyGradient(temperature, self.clip_low, self.clip_high, self.kl.coef, on_policy)

        def logprobs(name: str, model: Scorer) -> Logprobs:
            return Logprobs(name, model, temperature, objective.computed, supplies.passes, supplies.progress)

        annotators: list[Annotator] = [GroupAdvantages(standardised)]
        if not on_policy:
            annotators.append(logprobs("old", policy))
        if self.kl.coef:
            annotators.append(logprobs("reference", self.reference.load(supplies, policy)))
        return Method(annotators, objective, self.update_epochs, self.mini_batches)
