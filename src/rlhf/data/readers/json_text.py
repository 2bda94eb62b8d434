"""Reads JSON. Not through Arrow, which refuses mixed types, pads objects with nulls and forgets line numbers."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rlhf.data.readers.files import Text
from rlhf.data.readers.rows import MAX_DEPTH, MAX_ROW_SIZE, Numeral, Row, too_deep, too_large
from rlhf.errors import UserError, first_line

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


def read_json(text: Text) -> Iterator[Row]:
    """The content tells the layout, since .json and .jsonl are often swapped."""
    start = next(text.chunks(), "").lstrip()
    try:
        end = _LENIENT.raw_decode(start)[1]
        by_line = "\n" not in start[:end] and not start[end:].lstrip(" ").startswith("{")
    except (ValueError, RecursionError):
        by_line = start.partition("\n")[0].strip() != "{"
    if start.startswith("[") or not by_line:
        return _values(text, is_array=start.startswith("["))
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


def _row(origin: str, record: str) -> Row:
    try:
        values = parse(origin, record)
    except json.JSONDecodeError as error:
        return Row(origin, {}, f"invalid JSON at column {error.pos + 1} ({error.msg}). Put one object on each line.")
    except ValueError as error:
        return Row(origin, {}, f"{first_line(error)}. Mend or remove the row.")
    if not isinstance(values, dict):
        return Row(origin, {}, f'this is a {type(values).__name__}, not an object. Write a row as {{"column": value}}.')
    return Row(origin, values)


def _values(text: Text, is_array: bool) -> Iterator[Row]:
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
        if end - at > MAX_ROW_SIZE:
            raise too_large(origin)
        if end == len(buffer) and not is_whole:
            more = "".join(islice(chunks, 1 + ((end - at) >> 20)))  # doubles, so a long row takes linear time
            buffer, at, is_whole = buffer[at:] + more, 0, not more
            continue
        yield _row(origin, buffer[at:end])
        line, at = line + buffer.count("\n", at, end), end
