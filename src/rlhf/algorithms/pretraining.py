"""Trains a model to predict every token of documents, as an algorithm or as an auxiliary loss in online RL."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from rlhf.algorithms.base import Algorithm, AuxiliaryLoss, RunContext, TrainingStart
from rlhf.algorithms.offline import OfflineSettings, build_shape
from rlhf.data.loading import Datasets, load_datasets
from rlhf.data.offline_source import ExampleSource, groups_of, own_examples
from rlhf.data.settings import ColumnSettings, Sources
from rlhf.data.shapes.demonstrations import Documents
from rlhf.objectives.supervised import CrossEntropy
from rlhf.rollout.source import RolloutSource
from rlhf.seeds import derive_seed
from rlhf.settings import Settings
from rlhf.types import Example, Group, ModelStats

# These `data` keys describe the prompts' files, and don't apply to the documents.
_PROMPT_KEYS = ("weights", "subset", "split", "revision", "eval", "holdout", "encoding", "delimiter", "header")


class PretrainSettings(OfflineSettings):
    """`algorithm=pretrain` continues pretraining on plain text."""

    def shape(self, context: RunContext) -> Documents:
        return build_shape(Documents, context)

    def build(self, context: RunContext, start: TrainingStart[ExampleSource]) -> Algorithm:
        return Algorithm([], CrossEntropy())

    def describe(self, context: RunContext, source: ExampleSource, stats: ModelStats, folder: Path) -> None:
        """Documents have no turns, so the chat template's ending isn't added to the EOS ids."""
        context.pretrained.save_description(context.eos_token_ids, folder)


class MixedPretraining(Settings):
    """The `algorithm.pretrain` keys mix a pretraining loss into each update, as in PPO-ptx (arXiv:2203.02155)."""

    data: Sources | None = None
    coef: PositiveFloat = 0.05
    batch_size: PositiveInt = 8
    max_tokens: Annotated[int, Field(ge=2)] = 1024

    def documents(self, context: RunContext) -> Datasets[Example] | None:
        if self.data is None:
            return None
        own = {"train": self.data, "max_tokens": self.max_tokens, "columns": ColumnSettings()}
        data = context.data.model_copy(update=dict.fromkeys(_PROMPT_KEYS) | own)
        return load_datasets(
            build_shape(Documents, replace(context, data=data)), context.progress, "algorithm.pretrain.data"
        )

    def auxiliary_losses(self, context: RunContext, source: RolloutSource) -> dict[str, AuxiliaryLoss]:
        if (documents := source.documents) is None:
            return {}
        order = documents.order(self.batch_size, derive_seed(context.seed, "pretrain"))

        def groups(update: int) -> list[Group]:
            return groups_of(own_examples(documents.train, order.at(update), context.ranks))

        return {"pretrain": AuxiliaryLoss(CrossEntropy(), self.coef, groups)}
