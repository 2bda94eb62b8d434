"""Parses a list as Python or NumPy prints it, which is how pandas and `datasets` write one into a table's cell.

NumPy puts no commas between the items, and writes an inner list as `array([...], dtype=object)`.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from rlhf.errors import UserError

_NOTATION = re.compile(
    r"""(?P<text>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")
      | (?P<gap>(?<=[^\s,:\[])\s++(?!,))
      | (?P<nan>\bnan\b)
      | \barray(?=\() | ,\s*+(?:dtype=[\w'<]++|shape=\([\d,\s]*+\))""",
    re.VERBOSE,
)
_MAX_PARTS = 1 << 18  # NumPy prints at most 1,000 items, and `ast` would need gigabytes for a huge text of numbers
_IN_PYTHON = {"gap": ",", "nan": "None", None: ""}
# Where objects differ in their keys or types, `datasets` stores them as JSON text, and `to_csv` leaves them so.
# These match "PATH=TEXT", as in "[].content[]={...}".
_STORED_AS_JSON = re.compile(
    r"""\[\]=\{.*"(role|from)":"                                     # a message
      | \[\]\.content\[\]=\{                                         # a part of its content
      | \[\](\.function)?\.parameters[^=]*(?<!\.description)=\{"     # a tool's schema, or a part of it""",
    re.VERBOSE,
)
_CONTENT_AS_JSON = re.compile(r'\[\]\.content=\[\{"type":"(text|thinking)","')


class LossyListError(UserError):
    """Raised for a list that lost part of its data when it was printed. The message follows the column's name."""


def parse_printed(cell: str) -> Any:
    """Returns the list or object that the cell spells out, or None if it spells out none."""
    cell = cell.strip()
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return None
    source = _NOTATION.sub(lambda found: found["text"] or _IN_PYTHON[found.lastgroup], cell, _MAX_PARTS)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        parsed, is_numpy = ast.literal_eval(source), source != cell
        if isinstance(parsed, list | dict) and (is_numpy or repr(parsed) == cell):
            return _restored(parsed, "", is_numpy)
    return None


def _restored(value: Any, path: str, is_padded: bool) -> Any:
    """Undoes what `datasets` did to a value. Arrow pads each object with nulls for the keys that only others have."""
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if item is not None or not is_padded)
        return {key: _restored(item, f"{path}.{key}", is_padded) for key, item in kept}
    if isinstance(value, list):
        return [_restored(item, f"{path}[]", is_padded) for item in value]
    if value is Ellipsis:
        raise LossyListError(
            "is a list that NumPy printed with ... in place of most of its items, as it does past 1,000"
        )
    if _CONTENT_AS_JSON.match(placed := f"{path}={value}"):
        raise LossyListError(
            "has content that Dataset.to_csv wrote as JSON text, which can't be told from what was said"
        )
    return json.loads(value) if _STORED_AS_JSON.match(placed) else value
