"""The row that every file reader yields, the options that readers take, and the limits on a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from rlhf.errors import UserError
from rlhf.images.image import Image

MAX_ROW_SIZE = 32 << 20  # characters of text, or bytes
MAX_DEPTH = 100
T = TypeVar("T")
RowWarning = tuple[str, str]  # what may have been misread, and its fix


@dataclass(frozen=True)
class ReadOptions:
    """What the settings say about how to read one file."""

    encoding: str | None
    delimiter: str | None
    header: tuple[str, ...] | None
    split: str | None  # the sheet of a workbook, or the key of a list in a JSON object
    default_split: str
    main_columns: frozenset[str]  # a row that can be used has at least one of these

    def choose(self, name: str, noun: str, parts: Mapping[str, T]) -> T:
        """Returns the part of a file that the split names, or its only part if no split is set."""
        if self.split is None and len(parts) == 1:
            return next(iter(parts.values()))
        wanted = self.split or self.default_split
        if found := [key for key in parts if key == wanted] or [key for key in parts if key.lower() == wanted.lower()]:
            return parts[found[0]]
        lack = f"no {noun} {self.split!r}" if self.split else f"several {noun}s"
        raise UserError(
            f"{name} has {lack}. It has {', '.join(map(repr, parts)):.300}. "
            "Give this file by its own path, and choose with data.split, or for data.eval with data.eval_split."
        )


@dataclass(frozen=True)
class Row:
    """One row of a data file, as values by column. `origin` names its file and line for messages."""

    origin: str
    values: dict[str, Any]
    fault: str | None = None  # why this record is unreadable, and the fix. It then has no values
    is_text: bool = False  # from CSV, TSV or a workbook, where every cell is a str
    is_padded: bool = False  # from Arrow, where an object has a null for each key that only other rows have
    warnings: tuple[RowWarning, ...] = ()
    folder: Path = Path()  # where the relative paths of its images start
    images: tuple[Image, ...] | None = None  # of its `images` column, once they are read. None if `<image>` is text


class Numeral(float):
    """A JSON number that prints as it was typed, such as 1.50."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __repr__(self) -> str:
        return self._text


def too_large_error(origin: str) -> UserError:
    return UserError(
        f"{origin}: this row is over the limit of {MAX_ROW_SIZE >> 20} MiB. Split or remove it. "
        'If it is a whole table in JSON, write a row on each line, as to_json(orient="records", lines=True) does.'
    )


def no_splits_error(name: object, what: str = "is one file") -> UserError:
    return UserError(f"{name} {what}, with no subsets or splits. Set those keys to null.")


def too_deep_error(origin: str) -> UserError:
    return UserError(f"{origin}: this row is nested past the limit of {MAX_DEPTH} levels. Flatten or remove it.")
