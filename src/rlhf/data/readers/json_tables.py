"""Finds the rows in a JSON file that is one object, as pandas' `to_json` and web APIs write tables."""

from collections.abc import Iterator
from typing import Any

from rlhf.data.column_names import plain_name
from rlhf.data.readers.rows import ReadOptions
from rlhf.errors import UserError

_USUAL_KEYS = ("data", "rows", "records", "items", "results", "examples", "instances", "samples")
_DEEPEST = 3


def rows_in(name: str, document: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    """Returns the rows that the object holds, or None if the object is to be read as one row itself."""
    if options.split is None:
        if _is_row(document, options):
            return None
        if (rows := _from_pandas(name, document, options)) is not None:
            return rows
    lists = dict(_lists(document, ()))
    if options.split is None:
        likely = listed_rows(document, options)
        keys = likely or [key for key in lists if key.rpartition(".")[2] in (*_USUAL_KEYS, options.default_split)]
        lists = {key: lists[key] for key in keys}
    return options.choose(name, "list", lists) if lists else None


def listed_rows(document: dict[str, Any], options: ReadOptions) -> list[str]:
    """Returns the keys of the object's lists that have rows in them. Messages of a chat don't count as rows."""
    return [
        key
        for key, items in _lists(document, ())
        if any(_is_row(item, options) and not _is_message(item) for item in items[:100])
    ]


def _lists(value: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[str, list[Any]]]:
    for key, item in value.items():
        if isinstance(item, list):
            yield ".".join((*above, key)), item
        elif isinstance(item, dict) and len(above) + 1 < _DEEPEST:
            yield from _lists(item, (*above, key))


def _from_pandas(name: str, document: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            if len(set(map(str, names))) < len(names):
                raise UserError(f"{name}: two of its columns {names} have one name. Rename one.")
            return [dict(zip(map(str, names), row, strict=True)) if len(row) == len(names) else row for row in rows]
        case {"schema": {"fields": list(), **schema}, "data": list(rows)}:
            if schema.get("primaryKey") == ["index"]:  # the DataFrame's unnamed index, which is no column
                return [{key: value for key, value in row.items() if key != "index"} for row in rows]
            return list(rows)
    parts = list(document.values())
    main = [part for key, part in document.items() if plain_name(key) in options.main_columns]
    if parts and all(isinstance(part, dict) for part in parts):
        labels = dict.fromkeys(label for part in parts for label in part)
        if not main and (any(_is_row(part, options) for part in parts) or all(map(str.isdigit, document))):
            return parts  # orient="index"
        if main or all(map(str.isdigit, labels)):  # orient="columns", the default
            return [{column: cells.get(label) for column, cells in document.items()} for label in labels]
    is_in_lists = all(isinstance(part, list) for part in parts)  # as to_dict gives a table
    if is_in_lists and any(isinstance(cell, str | list) for cells in main for cell in cells):
        if len(set(map(len, parts))) > 1:
            counts = ", ".join(f"{column!r} has {len(cells)}" for column, cells in document.items())
            raise UserError(f"{name}: its columns differ in length: {counts:.200}. Give each a value for every row.")
        return [dict(zip(document, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return None


def _is_row(value: Any, options: ReadOptions, above: str = "") -> bool:
    """Tells whether this is an object with one text, chat or list of token ids in a column that could be read."""
    if not isinstance(value, dict):
        return False
    for key, cell in value.items():
        if (path := above + plain_name(key)) in options.main_columns:
            items = cell if isinstance(cell, list) else [cell]
            if isinstance(cell, str) or all(isinstance(item, int | float) or _is_message(item) for item in items):
                return True
        if any(column.startswith(f"{path}.") for column in options.main_columns) and _is_row(cell, options, f"{path}."):
            return True
    return False


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)
