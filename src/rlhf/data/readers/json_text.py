"""Reads JSON. Not through Arrow, which refuses mixed types, pads objects with nulls and forgets line numbers."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from rlhf.data.readers.files import Text
from rlhf.data.readers.json_tables import listed_rows, rows_in
from rlhf.data.readers.rows import MAX_DEPTH, MAX_ROW_SIZE, Numeral, ReadOptions, Row, no_parts, too_deep, too_large
from rlhf.errors import UserError, first_line

MAX_OBJECT_SIZE = 8 * MAX_ROW_SIZE  # characters of a file that is one object, which is parsed at once
_GAP = re.compile(r"[\s,\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return values


def _number(text: str) -> float:
    return number if repr(number := float(text)) == text else Numeral(text)


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, parse_constant=Numeral)
_LENIENT = json.JSONDecoder(parse_int=str)  # finds where a value ends, even one that the other refuses


def read_json(text: Text, options: ReadOptions) -> Iterator[Row]:
    """The content tells the layout, since .json and .jsonl are often swapped."""
    start = next(text.chunks(), "").lstrip()
    document = _only_object(text) if start.startswith("{") else {}
    if (items := rows_in(text.name, document, options)) is not None:
        return (_item_row(f"{text.name}, row {n}", item, options.header) for n, item in enumerate(items, 1))
    if options.split:
        raise no_parts(text.name)
    rows = _streamed(text, start, options.header)
    if keys := listed_rows(document, options):
        doubt = f"have a list {keys[0]!r} that looks like rows itself", "To read that list, name it in data.split."
        return (replace(row, doubts=(doubt,)) for row in rows)
    return rows


def _only_object(text: Text) -> dict[str, Any]:
    """Returns the valid object that is all of the file, or else an empty one."""
    with suppress(UserError):  # the fault is reported when the file is read as rows
        first, *more = islice(_values(text, False, None, MAX_OBJECT_SIZE), 2)
        if not more:
            return first.values
    return {}


def _streamed(text: Text, start: str, header: tuple[str, ...] | None) -> Iterator[Row]:
    try:
        end = _LENIENT.raw_decode(start)[1]
        by_line = "\n" not in start[:end] and not start[end:].lstrip(" ").startswith("{")
    except (ValueError, RecursionError):
        by_line = start.partition("\n")[0].strip() != "{"
    if start.startswith("[") or not by_line:
        return _values(text, start.startswith("["), header, MAX_ROW_SIZE)
    return (_row(f"{text.name}, line {number}", line) for number, line in text.lines() if line.strip())


def parse(origin: str, record: str) -> Any:
    try:
        value = _DECODER.decode(record)
    except RecursionError:
        raise too_deep(origin) from None
    if len(record) > 2 * MAX_DEPTH and record.count("{") + record.count("[") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
            level = [item for item in inner if isinstance(item, dict | list)]
        if level:
            raise too_deep(origin)
    return value


def _row(origin: str, record: str, header: tuple[str, ...] | None = None) -> Row:
    try:
        values = parse(origin, record)
    except json.JSONDecodeError as error:
        return Row(origin, {}, f"invalid JSON at column {error.pos + 1} ({error.msg}). Put one object on each line.")
    except ValueError as error:
        return Row(origin, {}, f"{first_line(error)}. Mend or remove the row.")
    return _item_row(origin, values, header)


def _item_row(origin: str, values: Any, header: tuple[str, ...] | None) -> Row:
    if isinstance(values, list):  # as pandas writes a row with orient="values"
        if header and len(header) == len(values):
            return Row(origin, dict(zip(header, values, strict=True)))
        fix = f'Write a row as {{"column": value}}, or name its {len(values)} values with data.header=[NAME,...].'
        return Row(origin, {}, f"this is a list, not an object. {fix}")
    if not isinstance(values, dict):
        return Row(origin, {}, f'this is a {type(values).__name__}, not an object. Write a row as {{"column": value}}.')
    return Row(origin, values)


def _values(text: Text, is_array: bool, header: tuple[str, ...] | None, largest: int) -> Iterator[Row]:
    """An array's items, or objects that follow each other. Past invalid JSON, nothing tells where a row starts."""
    chunks = text.chunks()
    buffer = next(chunks)
    at = buffer.index("[") + 1 if is_array else 0
    line, is_open, is_whole = 1 + buffer.count("\n", 0, at), is_array, False
    while True:
        start = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        origin = f"{text.name}, line {line}"
        if at == len(buffer) and is_whole:
            if is_open:
                raise UserError(f"{origin}: the array never closes, so the file is cut short. Copy or write it again.")
            return
        if at < len(buffer) and is_array and not is_open:
            raise UserError(f"{origin}: more follows the array. Give one array of objects, or one object on each line.")
        if is_open and buffer.startswith("]", at):
            at, is_open = at + 1, False
            continue
        try:
            end = _LENIENT.raw_decode(buffer, at)[1]
        except RecursionError:
            raise too_deep(origin) from None
        except json.JSONDecodeError as error:
            end = len(buffer)
            if is_whole or (error.pos < end - 16 and not error.msg.startswith("Unterminated")):
                line += buffer.count("\n", at, error.pos)
                raise UserError(f"{text.name}, line {line}: invalid JSON ({error.msg}). Mend it there.") from error
        if end - at > largest:
            raise too_large(origin)
        if end == len(buffer) and not is_whole:
            more = "".join(islice(chunks, 1 + ((end - at) >> 20)))  # doubles, so a long row takes linear time
            buffer, at, is_whole = buffer[at:] + more, 0, not more
            continue
        yield _row(origin, buffer[at:end], header)
        line, at = line + buffer.count("\n", at, end), end
