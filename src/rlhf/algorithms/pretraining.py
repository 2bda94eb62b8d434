"""Predicting every token of documents: as an algorithm, or as a loss beside an online one's."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from rlhf.algorithms.base import Algorithm, AuxiliaryLoss, RunContext, TrainingStart
from rlhf.algorithms.offline import OfflineSettings, shaped
from rlhf.data.loading import Datasets, load_datasets
from rlhf.data.offline_source import ExampleSource, groups_of
from rlhf.data.settings import ColumnSettings, Sources
from rlhf.data.shapes.demonstrations import Documents
from rlhf.objectives.supervised import CrossEntropy
from rlhf.rollout.source import RolloutSource
from rlhf.seeds import derive_seed
from rlhf.settings import Settings
from rlhf.types import Example, ModelStats

_OF_THE_PROMPTS = ("weights", "subset", "split", "revision", "eval", "holdout", "encoding", "delimiter", "header")


class PretrainSettings(OfflineSettings):
    def shape(self, context: RunContext) -> Documents:
        return shaped(Documents, context)

    def method(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], CrossEntropy())

    def describe(self, context: RunContext, source: ExampleSource, stats: ModelStats, folder: Path) -> None:
        """Documents have no turns, so the chat template's ending isn't added to the EOS ids."""
        context.pretrained.save_description(context.eos_token_ids, folder)


class MixedPretraining(Settings):
    data: Sources | None = None
    coef: PositiveFloat = 0.05
    batch_size: PositiveInt = 8
    max_tokens: Annotated[int, Field(ge=2)] = 1024

    def documents(self, context: RunContext) -> Datasets[Example] | None:
        if self.data is None:
            return None
        own = {"train": self.data, "max_tokens": self.max_tokens, "columns": ColumnSettings()}
        data = context.data.model_copy(update=dict.fromkeys(_OF_THE_PROMPTS) | own)
        return load_datasets(
            shaped(Documents, replace(context, data=data)), context.progress, "algorithm.pretrain.data"
        )

    def auxiliary_losses(self, context: RunContext, source: RolloutSource) -> dict[str, AuxiliaryLoss]:
        if (documents := source.documents) is None:
            return {}
        order = documents.order(self.batch_size, derive_seed(context.seed, "pretrain"))
        return {
            "pretrain": AuxiliaryLoss(
                CrossEntropy(), self.coef, lambda update: groups_of(documents.train[row] for row in order.at(update))
            )
        }
