import json
import pickle

import pytest

from rlhf.data.readers.rows import MAX_DEPTH, MAX_ROW_SIZE
from rlhf.errors import UserError

ROWS = [{"q": "é\u2028${x}", "a": 42, "tool": {"a": 1}}, {"q": "007", "a": "1/2", "tool": {"b": [None]}}]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS), [1, 3]),
        (json.dumps(ROWS), [1, 1]),
        ("\n" + json.dumps(ROWS, indent=1), [3, 10]),
        ("\n".join(json.dumps(row, indent=1) for row in ROWS), [1, 8]),
        ("".join(map(json.dumps, ROWS)), [1, 1]),
        ("[\n" + "".join(f"{json.dumps(row)},\n" for row in ROWS) + "]\n", [2, 3]),
        ("\n".join(json.dumps(row).replace(", ", ",\n", 1) for row in ROWS), [1, 3]),
        ("".join(f"\ufeff{json.dumps(row)}\r\n" for row in ROWS), [1, 2]),
    ],
)
def test_every_layout_gives_the_rows_and_their_lines(read, name, text, lines):
    rows = read(name, text)
    assert [row.values for row in rows] == ROWS
    assert [row.origin for row in rows] == [f"{name}, line {line}" for line in lines]


def test_a_long_array_keeps_its_line_numbers(read):
    items = [{"n": n, "text": 'a"\\é' * (600_000 if n == 7 else n % 50), "ok": True} for n in range(8000)]
    rows = read("a.json", json.dumps(items, indent=1))
    assert [row.values for row in rows] == items
    assert rows[-1].origin == f"a.json, line {2 + 5 * 7999}"


@pytest.mark.parametrize("typed", ["1.50", "1e3", "0.10000000000000000001", "1.5", "Infinity", "7"])
def test_a_number_prints_as_typed_in_another_process_too(read, typed):
    (row,) = pickle.loads(pickle.dumps(read("a.jsonl", f'{{"a": {typed}}}')))
    number = row.values["a"]
    assert (str(number), repr(number), f"{number}", number) == (typed, typed, typed, float(typed))


@pytest.mark.parametrize("layout", ["{}\n%s\n{}", "[{},\n%s,\n{}]"])
@pytest.mark.parametrize(
    ("record", "fault"),
    [("[1]", "a list, not an object"), ('{"a": 1, "a": 2}', "'a' appears twice"), ("9" * 5000, "digits")],
    ids=["list", "repeat", "digits"],
)
def test_reading_goes_past_a_bad_row(read, layout, record, fault):
    first, bad, last = read("a.json", layout % record)
    assert (first.fault, bad.origin, bad.values, last.fault) == (None, "a.json, line 2", {}, None)
    assert fault in bad.fault


def test_a_broken_first_line_leaves_the_others_readable(read):
    bad, good = read("a.jsonl", '{"a": \n{"a": 2}\n')
    assert "invalid JSON at column" in bad.fault
    assert good.values == {"a": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "has no rows"),
        ('[{"a": 1},\n{"a": 2}', "line 2: the array never closes"),
        ('[{"a": 1},\n{"a":\n tru}, {"a": 3}]', "line 3: invalid JSON"),
        ('[{"a": 1},\n{"a": "cut', "line 2: invalid JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: more follows the array"),
    ],
)
def test_a_broken_array_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read("a.json", text)


@pytest.mark.parametrize("layout", ["%s", "[%s]"])
def test_limits(read, layout):
    def nested(depth):
        return layout % ('{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert read("a.json", nested(MAX_DEPTH))[0].fault is None
    for depth in (MAX_DEPTH + 1, 100_000):
        with pytest.raises(UserError, match="line 1: this row is nested past"):
            read("a.json", nested(depth))
    with pytest.raises(UserError, match="line 1: this row is over the limit of 32 MiB"):
        read("a.json", layout % ('{"a": "' + "x" * MAX_ROW_SIZE + '"}'))
