"""The base of offline algorithms, which learn from a data set and generate nothing."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, TypeVar

from rlhf.algorithms.base import AlgorithmSettings, RunContext
from rlhf.algorithms.extra_models import FrozenSettings
from rlhf.data.loading import load_datasets
from rlhf.data.loss_masks import turn_ending
from rlhf.data.offline_source import ExampleSource
from rlhf.data.shapes.base import Shape
from rlhf.errors import UserError
from rlhf.types import Example, ModelStats, branches_of

S = TypeVar("S", bound=Shape[Example])

_ROWS_SEARCHED = 5000  # for added tokens; they are spread over the data, and few enough to keep the start quick


def row_limit(context: RunContext) -> int | None:
    """Returns the most tokens that a row may have, by `data.max_tokens` and the model's context."""
    return min(filter(None, (context.data.max_tokens, context.pretrained.context_length)), default=None)


def expect_rows_to_fit(settings: FrozenSettings, context: RunContext, key: str = "algorithm.reference") -> None:
    """Refuses a reference or teacher whose context is shorter than a row may be."""
    context_length, limit = settings.find(context.pretrained, key).context_length, row_limit(context)
    if context_length is not None and (limit is None or limit > context_length):
        raise UserError(
            f"{key}.path: this model reads at most {context_length} tokens. Set data.max_tokens to no more."
        )


def build_shape(kind: type[S], context: RunContext, **options: Any) -> S:
    """Builds a shape of this kind with the run's tokenizer, template and limits."""
    limit, vocabulary = row_limit(context), context.pretrained.vocabulary_size
    return kind(context.prompt_format(), context.data, limit, vocabulary, **options)


class OfflineSettings(AlgorithmSettings[ExampleSource]):
    """An offline algorithm has only to name the shape of its rows, and to build its objective."""

    generates = False

    @abstractmethod
    def shape(self, context: RunContext) -> Shape[Example]:
        """Returns what turns a row of the data into an example, such as a demonstration or a pair."""

    def source(self, context: RunContext) -> ExampleSource:
        if context.data.max_prompt_tokens is not None:
            raise UserError("data.max_prompt_tokens limits prompts to generate from. Here, set data.max_tokens.")
        sets = load_datasets(shape := self.shape(context), context.progress)
        return ExampleSource(
            sets=sets,
            order=sets.order(context.batch_size, context.seed),
            batch_size=context.batch_size,
            sample_groups=context.sample_groups,
            form=shape.form,
            is_for_scorer=self.heads != "tokens",
            ranks=context.ranks,
            progress=context.progress,
        )

    def added_targets(self, context: RunContext, source: ExampleSource) -> dict[int, str]:
        if not context.model.lora.rank or self.heads != "tokens":
            return {}
        added = {index: token for token, index in context.pretrained.tokenizer.get_added_vocab().items()}
        branches = (
            branch for row in source.sets.train.evenly_spaced(_ROWS_SEARCHED) for branch in branches_of(row.groups)
        )
        return {index: added[index] for branch in branches for index in added.keys() & branch.targets.tolist()}

    def describe(self, context: RunContext, source: ExampleSource, stats: ModelStats, folder: Path) -> None:
        """Adds the template's end-of-turn token to the EOS ids, since a base model has now learnt to stop with it."""
        ending = turn_ending(source.form).token_id
        context.pretrained.save_description(
            sorted({*context.eos_token_ids, *([] if ending is None else [ending])}), folder
        )
