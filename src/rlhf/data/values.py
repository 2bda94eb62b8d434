"""Converts a cell to the type that a field needs, or raises an error that names its column, given as `name`."""

import json
import math
import struct
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rlhf.data.printed_lists import LossyListError, parse_printed
from rlhf.errors import UserError

_LABEL_WORDS = {"true": 1.0, "yes": 1.0, "+": 1.0, "false": 0.0, "no": 0.0, "-": 0.0}


def invalid(name: object, wanted: str, value: Any) -> UserError:
    """Returns the error for a cell that is empty or isn't `wanted`."""
    if is_blank(value):
        return UserError(f"{name} is missing or empty. Mend or remove the row.")
    return _loss(value, name) or UserError(f"{name} must be {wanted}, but it is {value!r:.80}.")


def _loss(value: Any, name: object) -> UserError | None:
    """Returns the error for a cell that holds a printed list with parts missing, or None for any other cell."""
    try:
        if isinstance(value, str):
            parse_printed(value)
    except LossyListError as loss:
        return UserError(f"{name} {loss}. Save the data again with to_json or to_parquet.")
    return None


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str | bytes) and not value.strip())


def as_text(value: Any, name: object) -> str:
    """Returns a cell as text. A number, true or false is taken as it was written."""
    if not isinstance(value, str):
        if isinstance(value, int | float | Decimal) and (isinstance(value, int) or math.isfinite(value)):
            return json.dumps(value) if isinstance(value, bool) else str(value)
        raise invalid(name, "text", value)
    try:
        value.encode()
    except UnicodeError as error:
        raise UserError(f"{name} holds half of a surrogate pair. Mend or remove the row.") from error
    return value


def as_number(value: Any, name: object) -> float:
    """Returns a cell as a finite number."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bytes) and "_" not in str(value) and math.isfinite(found := float(value)):
            return found
    raise invalid(name, "a number, with a point for decimals", value)


def as_label(value: Any, name: object) -> float:
    """Returns a cell as a label from 0 for bad to 1 for good."""
    if isinstance(value, bytes) and value:  # as Compose-RL writes it
        value = int.from_bytes(value, "little")
    if isinstance(value, str) and (word := value.strip().lower()) in _LABEL_WORDS:
        return _LABEL_WORDS[word]
    with suppress(UserError):
        if 0 <= (found := as_number(value, name)) <= 1:
            return found
    raise invalid(name, "true, false, +, - or a number from 0 to 1", value)


def parse_nested(value: Any) -> Any:
    """Returns a list or object that was stored as text, in JSON or as Python or NumPy prints it, or else the value."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(LossyListError):  # it may be plain text, and `wrong` names this cause where a list is needed
            if (parsed := parse_printed(value)) is not None:
                return parsed
    return value


def ids_or_text(value: Any, name: object) -> Any:
    """Returns the list in a cell of a column that is named for token ids, or else the cell as it is."""
    if isinstance(value := parse_nested(value), str) and (loss := _loss(value, name)):
        raise loss
    return value


def as_list(value: Any, name: object) -> list[Any]:
    """Returns a cell as a list that isn't empty, parsing it if it was stored as text."""
    if not isinstance(found := parse_nested(value), list) or not found:
        raise invalid(name, "a list", found)
    return found


def as_token_ids(value: Any) -> list[int] | None:
    """Returns the ids in a list of integers, or in int64 bytes as Compose-RL writes them, or else None."""
    if isinstance(value, bytes) and len(value) % 8 == 0:
        return list(struct.unpack(f"<{len(value) // 8}q", value))
    return value if isinstance(value, list) and value and all(type(item) is int for item in value) else None
