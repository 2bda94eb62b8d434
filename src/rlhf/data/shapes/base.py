"""A shape is what an algorithm wants its rows to become."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

from rlhf.data.chat import PromptFormat
from rlhf.data.columns import Columns
from rlhf.data.settings import DataSettings
from rlhf.data.skipping import Notes
from rlhf.data.sources import Row
from rlhf.errors import UserError
from rlhf.types import T


class Made(NamedTuple, Generic[T]):
    """What one row became, with the length in tokens of each. Rows of one `topic` are held out together."""

    records: list[tuple[T, int]]
    topic: object


# It raises UserError for a bad row, and Unfit for one of no use.
Reader = Callable[[Row, Notes], Made[T]]


@dataclass(frozen=True)
class Shape(ABC, Generic[T]):
    """Its fields are part of the cache's key."""

    noun: ClassVar[str] = "rows"

    form: PromptFormat
    settings: DataSettings
    limit: int | None
    vocabulary: int | None

    @abstractmethod
    def reader(self, columns: Columns) -> Reader[T]: ...

    def expect_known(self, token_ids: Iterable[int]) -> None:
        ids = list(token_ids) or [0]
        if self.vocabulary is not None and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise UserError(
                f"it has a token that the model lacks (id {min(ids) if min(ids) < 0 else max(ids)}, where its ids "
                f"end at {self.vocabulary - 1}). Use the model's own tokenizer, or resize its embeddings."
            )
