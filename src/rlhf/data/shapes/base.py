"""Defines a shape: the kind of record that an algorithm wants its rows to become, such as prompts or pairs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

from rlhf.data.chat import PromptFormat
from rlhf.data.columns import Columns
from rlhf.data.row_report import RowNotes
from rlhf.data.settings import DataSettings
from rlhf.data.sources import Row
from rlhf.errors import UserError
from rlhf.images.image import HIGHEST_IMAGE_ID
from rlhf.types import T


class ConvertedRow(NamedTuple, Generic[T]):
    """The records that one row became, each with its length in tokens.

    `holdout_key` is the row's prompt or document, in any form. Rows with the same key are held out together.
    """

    records: list[tuple[T, int]]
    holdout_key: object


# Converts one row. It raises UserError if the row is bad, and UnusableRow if it is sound but of no use to this run.
RowConverter = Callable[[Row, RowNotes], ConvertedRow[T]]


@dataclass(frozen=True)
class Shape(ABC, Generic[T]):
    """A kind of record, with all that is needed to convert rows to it. Its fields are part of the cache's key.

    `limit` is the most tokens that a record may have, and `vocabulary` is the number of the model's embeddings. None
    turns either check off. `noun` is what messages call the rows.
    """

    noun: ClassVar[str] = "rows"
    takes_images: ClassVar[bool] = True

    form: PromptFormat
    settings: DataSettings
    limit: int | None
    vocabulary: int | None

    @abstractmethod
    def converter(self, columns: Columns) -> RowConverter[T]:
        """Takes the columns that this shape needs, and returns the function that converts one row."""

    def check_in_vocabulary(self, token_ids: Iterable[int]) -> None:
        """Raises if a token id has no embedding in the model."""
        has_images = self.form is not None and self.form.processor is not None
        ids = ([each for each in token_ids if each > HIGHEST_IMAGE_ID] if has_images else list(token_ids)) or [0]
        if self.vocabulary is not None and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise UserError(
                f"it has a token that the model lacks (id {min(ids) if min(ids) < 0 else max(ids)}, where its ids "
                f"end at {self.vocabulary - 1}). Use the model's own tokenizer, or resize its embeddings."
            )
