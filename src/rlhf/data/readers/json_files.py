"""Reads JSON and JSON Lines with the standard library's parser, and finds the rows in a file that is one object.

JSON Lines is streamed, and any other layout is held in memory as text. Arrow's reader, which `datasets` uses, won't do:
it refuses a column of mixed types, pads objects with nulls, and forgets line numbers.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from rlhf.data.column_names import plain_name
from rlhf.data.readers.files import TextFile
from rlhf.data.readers.rows import (
    MAX_DEPTH,
    MAX_ROW_SIZE,
    Numeral,
    ReadOptions,
    Row,
    no_splits_error,
    too_deep_error,
    too_large_error,
)
from rlhf.errors import UserError, first_line

MAX_OBJECT_SIZE = 8 * MAX_ROW_SIZE  # characters of a file that is one object, which is parsed at once
_GAP_CHARACTERS = " \t\n,\ufeff"
_GAP = re.compile(r"[\s,\ufeff]*")  # what may stand between two values
_ARRAY = re.compile(r"\s*\[")
_OBJECT = re.compile(r"\s*\{")
_INDENTED_OBJECT = re.compile(r"\s*\{[ \t]*\n")
_USUAL_KEYS = ("data", "rows", "records", "items", "results", "examples", "instances", "samples")
_MAX_NESTING = 3


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated key, of which the parser would silently keep the last value."""
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return values


def _number(text: str) -> float:
    """Parses a JSON decimal so that it prints as it was typed."""
    return number if repr(number := float(text)) == text else Numeral(text)


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, parse_constant=Numeral)
_LENIENT = json.JSONDecoder(parse_int=str)  # finds where a value ends, even one that the other refuses


def read_json(text: TextFile, options: ReadOptions) -> Iterator[Row]:
    """Returns the rows of a JSON file. The content tells the layout, since .json and .jsonl are often swapped."""
    document: dict[str, Any] = {}
    if _is_json_lines(text):
        rows = _line_rows(text)
    else:
        contents = text.read()
        document = _only_object(text.name, contents)
        rows = _line_rows(text) if _has_broken_first_line(contents) else _value_rows(text.name, contents, options)
    if (items := rows_in_object(text.name, document, options)) is not None:
        return (_item_row(f"{text.name}, row {n}", item, options.header) for n, item in enumerate(items, 1))
    if options.split:
        raise no_splits_error(text.name)
    if keys := keys_of_row_lists(document, options):
        warning = f"have a list {keys[0]!r} that looks like rows itself", "To read that list, name it in data.split."
        return (replace(row, warnings=(warning,)) for row in rows)
    return rows


def _is_json_lines(text: TextFile) -> bool:
    """Tells whether the first line is one whole value and more lines follow, so that the file can be streamed."""
    if text.head().startswith("["):
        return False
    match list(islice((line.strip() for _, line in text.lines(MAX_OBJECT_SIZE) if line.strip()), 2)):
        case [first, _]:
            with suppress(ValueError, RecursionError):
                return not first[_LENIENT.raw_decode(first)[1] :].lstrip().startswith("{")
    return False


def _has_broken_first_line(contents: str) -> bool:
    """Tells whether this is JSON Lines with an invalid first row, and not an array or an indented object."""
    if _ARRAY.match(contents) or _INDENTED_OBJECT.match(contents):
        return False
    try:
        _LENIENT.raw_decode(contents, _after_gap(contents, 0))
    except (ValueError, RecursionError):
        return True
    return False


def _only_object(name: str, contents: str) -> dict[str, Any]:
    """Returns the valid object that is all of the file, or else an empty one."""
    if len(contents) <= MAX_OBJECT_SIZE and _OBJECT.match(contents):
        with suppress(UserError):  # the fault is reported when the file is read as rows
            return _row(name, contents.rstrip(_GAP_CHARACTERS)).values
    return {}


def _line_rows(text: TextFile) -> Iterator[Row]:
    return (_row(f"{text.name}, line {number}", line) for number, line in text.lines() if line.strip())


def _value_rows(name: str, contents: str, options: ReadOptions) -> Iterator[Row]:
    """Yields an array's items, or objects that follow each other, one at a time so that each is named by its line.

    Invalid JSON stops the reading, since nothing then tells where the next row starts.
    """
    is_array = _ARRAY.match(contents) is not None
    line, previous_start = 1, 0
    end = contents.index("[") + 1 if is_array else 0
    while True:
        start = _after_gap(contents, end)
        line, previous_start = line + contents.count("\n", previous_start, start), start
        origin = f"{name}, line {line}"
        if start == len(contents):
            if is_array:
                raise UserError(f"{origin}: the array never closes, so the file is cut short. Copy or write it again.")
            return
        if is_array and contents[start] == "]":
            break
        try:
            _, end = _LENIENT.raw_decode(contents, start)
        except RecursionError:
            raise too_deep_error(origin) from None
        except json.JSONDecodeError as error:
            raise UserError(f"{name}, line {error.lineno}: invalid JSON ({error.msg}). Mend it there.") from error
        if end - start > MAX_ROW_SIZE:
            raise too_large_error(origin)
        yield _row(origin, contents[start:end], options.header)
    if (rest := _after_gap(contents, start + 1)) < len(contents):
        line += contents.count("\n", start, rest)
        raise UserError(
            f"{name}, line {line}: more follows the array. Give one array of objects, or one object on each line."
        )


def _after_gap(contents: str, position: int) -> int:
    gap = _GAP.match(contents, position)
    assert gap is not None
    return gap.end()


def parse(origin: str, record: str) -> Any:
    """Parses one JSON value, and refuses one that is nested too deeply for later code to walk."""
    try:
        value = _DECODER.decode(record)
    except RecursionError:
        raise too_deep_error(origin) from None
    if len(record) > 2 * MAX_DEPTH and record.count("{") + record.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
            level = [item for item in inner if isinstance(item, dict | list)]
        if level:
            raise too_deep_error(origin)
    return value


def _row(origin: str, record: str, header: tuple[str, ...] | None = None) -> Row:
    """Parses one row. Invalid JSON gives a row with a fault, so that reading can go on."""
    try:
        values = parse(origin, record)
    except json.JSONDecodeError as error:
        return Row(origin, {}, f"invalid JSON at column {error.pos + 1} ({error.msg}). Put one object on each line.")
    except ValueError as error:
        return Row(origin, {}, f"{first_line(error)}. Mend or remove the row.")
    return _item_row(origin, values, header)


def _item_row(origin: str, values: Any, header: tuple[str, ...] | None) -> Row:
    """Makes a row of a parsed value, which must be an object, or a list with a value for each name in `header`."""
    if isinstance(values, list):  # as pandas writes a row with orient="values"
        if header and len(header) == len(values):
            return Row(origin, dict(zip(header, values, strict=True)))
        fix = f'Write a row as {{"column": value}}, or name its {len(values)} values with data.header=[NAME,...].'
        return Row(origin, {}, f"this is a list, not an object. {fix}")
    if not isinstance(values, dict):
        return Row(origin, {}, f'this is a {type(values).__name__}, not an object. Write a row as {{"column": value}}.')
    return Row(origin, values)


def rows_in_object(name: str, document: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    """Returns the rows that the object holds, or None if the object is to be read as one row itself."""
    if options.split is None:
        if _is_row(document, options):
            return None
        if (rows := _from_pandas(name, document, options)) is not None:
            return rows
    lists = dict(_lists(document, ()))
    if options.split is None:
        likely = keys_of_row_lists(document, options)
        keys = likely or [key for key in lists if key.rpartition(".")[2] in (*_USUAL_KEYS, options.default_split)]
        lists = {key: lists[key] for key in keys}
    return options.choose(name, "list", lists) if lists else None


def keys_of_row_lists(document: dict[str, Any], options: ReadOptions) -> list[str]:
    """Returns the keys of the object's lists that have rows in them. Messages of a chat don't count as rows."""
    return [
        key
        for key, items in _lists(document, ())
        if any(_is_row(item, options) and not _is_message(item) for item in items[:100])
    ]


def _lists(value: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[str, list[Any]]]:
    """Yields the lists in an object and in the objects within it, each with its dotted key."""
    for key, item in value.items():
        if isinstance(item, list):
            yield ".".join((*above, key)), item
        elif isinstance(item, dict) and len(above) + 1 < _MAX_NESTING:
            yield from _lists(item, (*above, key))


def _from_pandas(name: str, document: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    """Returns the rows of a table that pandas' `to_json` or `to_dict` wrote, or None if this is no such table."""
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
