"""`reward_model`, `classifier` and `prm`: a language model's body, with a head that gives one number."""

from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeFloat, model_validator

from rlhf.algorithms.base import Algorithm, RunContext, TrainingStart
from rlhf.algorithms.companions import outputs
from rlhf.algorithms.offline import OfflineSettings, shaped
from rlhf.data.loss_masks import turn_ending
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.preferences import LabelledReplies, Pairs
from rlhf.data.shapes.steps import LabelledSteps
from rlhf.errors import UserError
from rlhf.models.scorer_export import expect_scorer, save_scorer_description
from rlhf.models.spec import Heads
from rlhf.objectives.reward_modeling import RANKING_LOSSES, BinaryClassification, PairwiseRanking
from rlhf.settings import NameIn
from rlhf.types import ModelStats, branches_of

_ROWS_MEASURED = 128  # of the training set, where nothing is held out


class ScorerSettings(OfflineSettings):
    @property
    def heads(self) -> Heads:
        return "scores"

    def source(self, context: RunContext) -> ExampleSource:
        expect_scorer(context.pretrained, self.heads == "steps")
        return super().source(context)

    def reading(self) -> dict[str, Any]:
        return {}

    def describe(self, context: RunContext, source: ExampleSource, stats: ModelStats, folder: Path) -> None:
        example = source.sets.train[0]
        reading = {"text": "chat" if example.is_chat else "joined", "arguments": context.data.chat_template_kwargs}
        group = example.groups[0]
        last_tokens = (group.prompt_ids + group.branches[0].token_ids)[-2:-1]
        if example.is_chat:  # this row may have been cut before its ending
            closer, tail, _ = turn_ending(source.form)
            last_tokens += source.form.encode_part(closer + tail)[-1:]
        save_scorer_description(context.pretrained, reading | self.reading(), stats, last_tokens, folder)


class RewardModelSettings(ScorerSettings):
    loss: Annotated[str, NameIn(RANKING_LOSSES)]
    margin: float
    centre_coef: NonNegativeFloat

    @model_validator(mode="after")
    def _margin_is_used(self) -> Self:
        if self.margin and not RANKING_LOSSES[self.loss].takes_margin:
            raise UserError(f"algorithm.margin would go unused under algorithm.loss={self.loss}. Drop it.")
        return self

    def shape(self, context: RunContext) -> Pairs:
        return shaped(Pairs, context, is_for_scorer=True, reads_margin=RANKING_LOSSES[self.loss].takes_margin)

    def method(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        objective = PairwiseRanking(RANKING_LOSSES[self.loss], self.margin, self.centre_coef)
        return Algorithm([], objective, stats=lambda: _statistics(context, start))


def _statistics(context: RunContext, start: TrainingStart[ExampleSource]) -> ModelStats:
    """Of chosen and rejected scores together."""
    source = start.source
    annotate, found = outputs(context, start.policy, 1.0, scores="values"), []
    records = next(iter(source.sets.eval.values()), source.sets.train.evenly_spaced(_ROWS_MEASURED))
    for groups in source.batches(records, "the scores' mean and spread"):
        annotate(groups)
        found += [branch.per_token["scores"] for branch in branches_of(groups)]
    std, mean = map(float, torch.std_mean(torch.cat(found).double()))
    return {"mean": mean, "std": std} if 0 < std < torch.inf else {}


class ClassifierSettings(ScorerSettings):
    def shape(self, context: RunContext) -> LabelledReplies:
        return shaped(LabelledReplies, context, is_for_scorer=True)

    def method(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], BinaryClassification())


class PRMSettings(ScorerSettings):
    step_separator: str = Field(min_length=1)

    @property
    def heads(self) -> Heads:
        return "steps"

    def reading(self) -> dict[str, Any]:
        return {"step_separator": self.step_separator}

    def shape(self, context: RunContext) -> LabelledSteps:
        return shaped(LabelledSteps, context, is_for_scorer=True, separator=self.step_separator)

    def method(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], BinaryClassification(finds_mistakes=True))
