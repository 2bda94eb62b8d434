"""`reward_model`, `classifier` and `prm`: a language model's body, with a head that gives one number."""

import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, model_validator

from rlhf.algorithms.base import Algorithm, RunContext, TrainingStart
from rlhf.algorithms.offline import OfflineSettings, build_shape
from rlhf.annotators.model_outputs import ModelOutputs
from rlhf.data.loss_masks import turn_ending
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.preferences import LabelledReplies, Pairs
from rlhf.data.shapes.steps import LabelledSteps
from rlhf.errors import UserError
from rlhf.models.scorer_export import expect_scorer, save_scorer_description
from rlhf.models.spec import Heads
from rlhf.objectives.reward_modeling import RANKING_LOSSES, BinaryClassification, PairwiseRanking
from rlhf.settings import NameIn
from rlhf.shares import moments
from rlhf.types import ModelStats, branches_of

_ROWS_MEASURED = 128  # of the training set, where nothing is held out


class ScorerSettings(OfflineSettings):
    """The base of algorithms that train a model to score text, and not to write it."""

    @property
    def heads(self) -> Heads:
        return "scores"

    def source(self, context: RunContext) -> ExampleSource:
        expect_scorer(context.pretrained, self.heads == "steps")
        return super().source(context)

    def input_format(self) -> dict[str, Any]:
        """Returns what else must be saved with the model, so that `reward=model` feeds it as it was trained."""
        return {}

    def describe(self, context: RunContext, source: ExampleSource, stats: ModelStats, folder: Path) -> None:
        example = source.sets.train[0]
        input_format = {"text": "chat" if example.is_chat else "joined", "arguments": context.data.chat_template_kwargs}
        group = example.groups[0]
        last_tokens = group.sequence(group.branches[0])[-2:-1]
        if example.is_chat:  # this row may have been cut before its ending
            closer, tail, _ = turn_ending(source.form)
            last_tokens += source.form.encode_part(closer + tail)[-1:]
        save_scorer_description(context.pretrained, input_format | self.input_format(), stats, last_tokens, folder)


class RewardModelSettings(ScorerSettings):
    """`algorithm=reward_model` learns to score a pair's chosen response above its rejected one."""

    loss: Annotated[str, NameIn(RANKING_LOSSES)]
    margin: float
    centre_coef: NonNegativeFloat

    @model_validator(mode="after")
    def _margin_is_used(self) -> Self:
        if self.margin and not RANKING_LOSSES[self.loss].takes_margin:
            raise UserError(f"algorithm.margin would go unused under algorithm.loss={self.loss}. Drop it.")
        return self

    def shape(self, context: RunContext) -> Pairs:
        return build_shape(Pairs, context, is_for_scorer=True, reads_margin=RANKING_LOSSES[self.loss].takes_margin)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        objective = PairwiseRanking(RANKING_LOSSES[self.loss], self.margin, self.centre_coef)
        return Algorithm([], objective, stats=lambda: _statistics(context, start))


def _statistics(context: RunContext, start: TrainingStart[ExampleSource]) -> ModelStats:
    """Measures the mean and standard deviation of the chosen and rejected scores together, for standardising."""
    source = start.source
    annotate, found = ModelOutputs(context.runner(start.policy), {"scores": "values"}, context.progress), []
    records = next(iter(source.sets.eval.values()), source.sets.train.evenly_spaced(_ROWS_MEASURED))
    for groups in source.batches(records, "the scores' mean and spread"):
        annotate(groups)
        found += [branch.per_token["scores"] for branch in branches_of(groups)]
    scores = moments(context.ranks, found)
    std = math.sqrt(scores.sample_variance)
    return {"mean": scores.mean, "std": std} if 0 < std < math.inf else {}


class ClassifierSettings(ScorerSettings):
    """`algorithm=classifier` learns the probability that a response is labelled good."""

    def shape(self, context: RunContext) -> LabelledReplies:
        return build_shape(LabelledReplies, context, is_for_scorer=True)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], BinaryClassification())


class PRMSettings(ScorerSettings):
    """`algorithm=prm` trains a process reward model, which scores each step of a solution (arXiv:2305.20050)."""

    step_separator: str = Field(min_length=1)

    @property
    def heads(self) -> Heads:
        return "steps"

    def input_format(self) -> dict[str, Any]:
        return {"step_separator": self.step_separator}

    def shape(self, context: RunContext) -> LabelledSteps:
        return build_shape(LabelledSteps, context, is_for_scorer=True, separator=self.step_separator)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], BinaryClassification(finds_mistakes=True))
