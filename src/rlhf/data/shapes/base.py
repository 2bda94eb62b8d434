"""A shape is what an algorithm wants its rows to become."""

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
from rlhf.types import T


class ConvertedRow(NamedTuple, Generic[T]):
    """What one row became, with the length in tokens of each. Rows of one `holdout_key` are held out together."""

    records: list[tuple[T, int]]
    holdout_key: object


# It raises UserError for a bad row, and UnusableRow for one of no use.
RowConverter = Callable[[Row, RowNotes], ConvertedRow[T]]


@dataclass(frozen=True)
class Shape(ABC, Generic[T]):
    """Its fields are part of the cache's key."""

    noun: ClassVar[str] = "rows"

    form: PromptFormat
    settings: DataSettings
    limit: int | None
    vocabulary: int | None

    @abstractmethod
    def converter(self, columns: Columns) -> RowConverter[T]: ...

    def check_in_vocabulary(self, token_ids: Iterable[int]) -> None:
        ids = list(token_ids) or [0]
        if self.vocabulary is not None and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise UserError(
                f"it has a token that the model lacks (id {min(ids) if min(ids) < 0 else max(ids)}, where its ids "
                f"end at {self.vocabulary - 1}). Use the model's own tokenizer, or resize its embeddings."
            )
