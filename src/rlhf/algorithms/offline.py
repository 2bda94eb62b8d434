"""What algorithms share that learn from their data alone."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, TypeVar

from rlhf.algorithms.base import AlgorithmSettings, RunContext
from rlhf.algorithms.companions import FrozenSettings
from rlhf.algorithms.rollouts import prompt_format
from rlhf.data.loading import load_datasets
from rlhf.data.loss_masks import turn_ending
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.base import Shape
from rlhf.errors import UserError
from rlhf.types import Example, ModelStats, branches_of

S = TypeVar("S", bound=Shape[Example])

_ROWS_SEARCHED = 5000  # for added tokens; they are spread over the data, and few enough to keep the start quick


def row_limit(context: RunContext) -> int | None:
    return min(filter(None, (context.data.max_tokens, context.pretrained.context_length)), default=None)


def expect_companion(settings: FrozenSettings, context: RunContext, key: str = "algorithm.reference") -> None:
    context_length, limit = settings.find(context.pretrained, key).context_length, row_limit(context)
    if context_length is not None and (limit is None or limit > context_length):
        raise UserError(
            f"{key}.path: this model reads at most {context_length} tokens. Set data.max_tokens to no more."
        )


def shaped(kind: type[S], context: RunContext, **options: Any) -> S:
    limit, vocabulary = row_limit(context), context.pretrained.vocabulary_size
    return kind(prompt_format(context), context.data, limit, vocabulary, **options)


class OfflineSettings(AlgorithmSettings[ExampleSource]):
    generates = False

    @abstractmethod
    def shape(self, context: RunContext) -> Shape[Example]: ...

    def source(self, context: RunContext) -> ExampleSource:
        if context.data.max_prompt_tokens is not None:
            raise UserError("data.max_prompt_tokens limits prompts to generate from. Here, set data.max_tokens.")
        sets = load_datasets(shape := self.shape(context), context.progress)
        return ExampleSource(
            *(sets, sets.order(context.batch_size, context.seed), context.batch_size, context.sample_groups),
            *(shape.form, context.progress, self.heads != "tokens"),
        )

    def added_targets(self, context: RunContext, source: ExampleSource) -> dict[int, str]:
        if not context.model.lora.rank or self.heads != "tokens":
            return {}
        added = {index: token for token, index in context.pretrained.tokenizer.get_added_vocab().items()}
        branches = (
            branch for row in source.sets.train.evenly_spaced(_ROWS_SEARCHED) for branch in branches_of(row.groups)
        )
        return {index: added[index] for branch in branches for index in added.keys() & branch.targets}

    def describe(self, context: RunContext, source: ExampleSource, stats: ModelStats, folder: Path) -> None:
        """A base model learns to end its turn with the template's token, which its own files may not name."""
        ending = turn_ending(source.form).token_id
        context.pretrained.save_description(
            sorted({*context.eos_token_ids, *([] if ending is None else [ending])}), folder
        )
