"""`rejection_sampling` and `iterative_dpo`. A step is a round: it generates, scores, selects and trains."""

from dataclasses import replace
from functools import partial
from typing import Self

from pydantic import PositiveInt, model_validator

from rlhf.algorithms.base import Algorithm, AlgorithmSettings, Requirements, RunContext, TrainingStart
from rlhf.algorithms.online import rollout_source
from rlhf.algorithms.preferences import PairSettings
from rlhf.annotators.references import SummedLogprobs
from rlhf.errors import UserError
from rlhf.models.pretrained import Pretrained
from rlhf.objectives.supervised import CrossEntropy
from rlhf.rollout.rounds import ConditionOnReward, RoundSource, Selection, best, best_and_worst
from rlhf.rollout.source import RolloutSource

_CONDITION_TOKENS = 32  # room for a stated reward


class RoundSettings(AlgorithmSettings[RolloutSource]):
    """The keys that the algorithms which work in rounds have in common."""

    group_size: PositiveInt
    update_epochs: PositiveInt
    mini_batches: PositiveInt

    @property
    def roles(self) -> list[str]:
        return ["reward"]

    def rounds(self, context: RunContext, select: Selection, added_tokens: int = 0) -> RolloutSource:
        """Builds a source that trains on what `select` picks from each group."""
        kind = partial(RoundSource, select=select, keep=context.keep_round)
        requirements = self.requirements(context.pretrained)
        return rollout_source(context, requirements, self.group_size, kind=kind, added_tokens=added_tokens)


class RejectionSamplingSettings(RoundSettings):
    """Rejection sampling does SFT on each prompt's best response, or with `condition_on` on all of them."""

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
        return self.rounds(context, ConditionOnReward(context.prompt_format(), self.condition_on), _CONDITION_TOKENS)

    def build(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        return Algorithm([], CrossEntropy(), self.update_epochs, self.mini_batches)


class IterativeDPOSettings(PairSettings, RoundSettings):
    """Iterative DPO trains on a pair of each prompt's best and worst response."""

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

    def build(self, context: RunContext, start: TrainingStart[RolloutSource]) -> Algorithm:
        algorithm = self.build_for_pairs(
            context, start.policy, lambda: SummedLogprobs(self.reference.annotator(context, start.policy, 1.0))
        )
        return replace(algorithm, update_epochs=self.update_epochs, mini_batches=self.mini_batches)
