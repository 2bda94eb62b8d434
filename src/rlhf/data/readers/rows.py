"""What every reader gives, and the limits on it."""

from dataclasses import dataclass
from typing import Any, Self

from rlhf.errors import UserError

MAX_ROW_SIZE = 32 << 20  # characters of text, or bytes
MAX_DEPTH = 100


@dataclass(frozen=True)
class Row:
    origin: str
    values: dict[str, Any]
    fault: str | None = None  # why this record is unreadable, and the fix. It then has no values
    is_text: bool = False  # from CSV or TSV, where every cell is a str
    is_padded: bool = False  # from Arrow, where an object has a null for each key that only other rows have


class Numeral(float):
    """A JSON number that prints as it was typed, such as 1.50."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __repr__(self) -> str:
        return self._text


def too_large(origin: str) -> UserError:
    return UserError(f"{origin}: this row is over the limit of {MAX_ROW_SIZE >> 20} MiB. Split or remove it.")


def too_deep(origin: str) -> UserError:
    return UserError(f"{origin}: this row is nested past the limit of {MAX_DEPTH} levels. Flatten or remove it.")
