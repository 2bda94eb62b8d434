"""`rejection_sampling` and `iterative_dpo`. A step is a round: it generates, scores, selects and trains."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from pydantic import PositiveInt, model_validator

from rlhf.algorithms.base import Algorithm, AlgorithmSettings, Requirements, RunContext, TrainingStart
from rlhf.algorithms.online import rollout_source
from rlhf.algorithms.preferences import PairSettings
from rlhf.algorithms.rollouts import prompt_format
from rlhf.annotators.references import Summed
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.supervised import CrossEntropy
from rlhf.rollout.rounds import Condition, Line, RoundSource, Selection, best, best_and_worst
from rlhf.rollout.source import RolloutSource

_CONDITION_TOKENS = 32  # room for a stated reward


class RoundSettings(AlgorithmSettings[RolloutSource]):
    group_size: PositiveInt
    update_epochs: PositiveInt
    mini_batches: PositiveInt

    @property
    def roles(self) -> list[str]:
        return ["reward"]

    def rounds(self, context: RunContext, select: Selection, added_tokens: int = 0) -> RolloutSource:
        def keep(step: int, lines: Sequence[Line]) -> None:
            context.ranks.first(lambda: context.keep_round(step, lines))

        kind = partial(RoundSource, select=select, keep=keep)
        requirements = self.requirements(context.pretrained)
        return rollout_source(context, requirements, self.group_size, kind=kind, added_tokens=added_tokens)


class RejectionSamplingSettings(RoundSettings):
    min_reward: float | None
    condition_on: float | None

    @model_validator(mode="after")
    def _selects_one_way(self) -> Self:
        if self.min_reward is not None and self.condition_on is not None:
            raise UserError("algorithm.min_reward would go unused: algorithm.condition_on trains on every response.")
        return self

    def requirements(self, policy: Pretrained) -> Requirements:
        kept = 1 if self.condition_on is None else None
        return Requirements(mini_batches=self.mini_batches, kept_responses=kept, splits_groups=True)

    def source(self, context: RunContext) -> RolloutSource:
        if self.condition_on is None:
            return self.rounds(context, partial(best, self.min_reward))
        if context.has_episodes:
            raise UserError("algorithm.condition_on rewrites prompts, which an environment may too. Drop one of them.")
        return self.rounds(context, Condition(prompt_format(context), self.condition_on), _CONDITION_TOKENS)

    def method(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        return Algorithm([], CrossEntropy(), self.update_epochs, self.mini_batches)


class IterativeDPOSettings(PairSettings, RoundSettings):
    @property
    def roles(self) -> list[str]:
        return ["reward"] + ["reference"] * self.pair_loss.needs_reference

    def requirements(self, policy: Pretrained) -> Requirements:
        requirements = self.reference.requirements(policy, self.pair_loss.needs_reference)
        return replace(requirements, mini_batches=self.mini_batches, kept_responses=2)

    def source(self, context: RunContext) -> RolloutSource:
        if self.group_size < 2:
            raise UserError("algorithm.group_size: a pair is the best and the worst response, so it needs at least 2.")
        return self.rounds(context, best_and_worst)

    def method(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        method = self.pair_method(
            context, start.policy, lambda: Summed(self.reference.annotator(context, start.policy, 1.0))
        )
        return replace(method, update_epochs=self.update_epochs, mini_batches=self.mini_batches)
