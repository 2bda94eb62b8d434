"""What algorithms share that learn from their data alone."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, TypeVar

from rlhf.algorithms.base import AlgorithmSettings, Supplies
from rlhf.algorithms.companions import FrozenSettings
from rlhf.algorithms.rollouts import prompt_format
from rlhf.data.offline_source import ExampleSource
from rlhf.data.sets import load_sets
from rlhf.data.shapes.base import Shape
from rlhf.data.turns import ending_of
from rlhf.errors import UserError
from rlhf.types import Example, Facts, branches_of

S = TypeVar("S", bound=Shape[Example])

_ROWS_SEARCHED = 5000  # for added tokens; they are spread over the data, and few enough to keep the start quick


def row_limit(supplies: Supplies) -> int | None:
    return min(filter(None, (supplies.data.max_tokens, supplies.pretrained.context_length)), default=None)


def expect_companion(settings: FrozenSettings, supplies: Supplies, key: str = "algorithm.reference") -> None:
    context, limit = settings.find(supplies.pretrained, key).context_length, row_limit(supplies)
    if context is not None and (limit is None or limit > context):
        raise UserError(f"{key}.path: this model reads at most {context} tokens. Set data.max_tokens to no more.")


def shaped(kind: type[S], supplies: Supplies, **options: Any) -> S:
    limit, vocabulary = row_limit(supplies), supplies.pretrained.vocabulary_size
    return kind(prompt_format(supplies), supplies.data, limit, vocabulary, **options)


class OfflineSettings(AlgorithmSettings[ExampleSource]):
    generates = False

    @abstractmethod
    def shape(self, supplies: Supplies) -> Shape[Example]: ...

    def source(self, supplies: Supplies) -> ExampleSource:
        if supplies.data.max_prompt_tokens is not None:
            raise UserError("data.max_prompt_tokens limits prompts to generate from. Here, set data.max_tokens.")
        sets = load_sets(shape := self.shape(supplies), supplies.progress)
        return ExampleSource(
            *(sets, sets.order(supplies.batch_size, supplies.seed), supplies.batch_size, supplies.sample_groups),
            *(shape.form, supplies.progress, self.heads != "tokens"),
        )

    def added_targets(self, supplies: Supplies, source: ExampleSource) -> dict[int, str]:
        if not supplies.model.lora.rank or self.heads != "tokens":
            return {}
        added = {index: token for token, index in supplies.pretrained.tokenizer.get_added_vocab().items()}
        branches = (branch for row in source.sets.train.spread(_ROWS_SEARCHED) for branch in branches_of(row.groups))
        return {index: added[index] for branch in branches for index in added.keys() & branch.targets}

    def describe(self, supplies: Supplies, source: ExampleSource, facts: Facts, folder: Path) -> None:
        """A base model learns to end its turn with the template's token, which its own files may not name."""
        ending = ending_of(source.form).token_id
        supplies.pretrained.describe(sorted({*supplies.eos_token_ids, *([] if ending is None else [ending])}), folder)
