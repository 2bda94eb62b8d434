"""Predicting every token of documents: as an algorithm, or as a loss beside an online one's."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from rlhf.algorithms.base import Method, MixedIn, Start, Supplies
from rlhf.algorithms.offline import OfflineSettings, shaped
from rlhf.data.offline_source import ExampleSource, groups_of
from rlhf.data.sets import Sets, load_sets
from rlhf.data.settings import ColumnSettings, Sources
from rlhf.data.shapes.demonstrations import Documents
from rlhf.objectives.imitation import CrossEntropy
from rlhf.rollout.source import RolloutSource
from rlhf.seeds import derive_seed
from rlhf.settings import Settings
from rlhf.types import Example, Facts

_OF_THE_PROMPTS = ("weights", "subset", "split", "revision", "eval", "holdout", "encoding", "delimiter", "header")


class PretrainSettings(OfflineSettings):
    def shape(self, supplies: Supplies) -> Documents:
        return shaped(Documents, supplies)

    def method(self, supplies: Supplies, start: Start[ExampleSource]) -> Method:
        return Method([], CrossEntropy())

    def describe(self, supplies: Supplies, source: ExampleSource, facts: Facts, folder: Path) -> None:
        """Documents have no turns, so the chat template's ending isn't added to the EOS ids."""
        supplies.pretrained.describe(supplies.eos_token_ids, folder)


class MixedPretraining(Settings):
    data: Sources | None = None
    coef: PositiveFloat = 0.05
    batch_size: PositiveInt = 8
    max_tokens: Annotated[int, Field(ge=2)] = 1024

    def documents(self, supplies: Supplies) -> Sets[Example] | None:
        if self.data is None:
            return None
        own = {"train": self.data, "max_tokens": self.max_tokens, "columns": ColumnSettings()}
        data = supplies.data.model_copy(update=dict.fromkeys(_OF_THE_PROMPTS) | own)
        return load_sets(shaped(Documents, replace(supplies, data=data)), supplies.progress, "algorithm.pretrain.data")

    def mixed_in(self, supplies: Supplies, source: RolloutSource) -> dict[str, MixedIn]:
        if (documents := source.documents) is None:
            return {}
        order = documents.order(self.batch_size, derive_seed(supplies.seed, "pretrain"))
        return {
            "pretrain": MixedIn(
                CrossEntropy(), self.coef, lambda update: groups_of(documents.train[row] for row in order.at(update))
            )
        }
