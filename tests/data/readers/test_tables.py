import csv
import io

import pytest

from rlhf.errors import UserError

CELLS = [["prompt", "answer"], ['Say "hi", café; ${x}', "007"], ["Two\nlines", "NA"], ["None", "1.50"], ["{a}", ""]]
ROWS = [dict(zip(CELLS[0], cells, strict=True)) for cells in CELLS[1:]]


def saved(cells, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(cells)
    return text.getvalue()


def values(rows):
    assert all(row.is_text and not row.fault for row in rows)
    return [row.values for row in rows]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "cells",
    [
        CELLS,
        [["Sums for May"], [], *CELLS],
        [["Sums", ""], ["", ""], *CELLS, ["", ""]],
        [[*cells, "", ""] for cells in CELLS],
        [*CELLS[:2], *CELLS[:1], *CELLS[2:]],
    ],
    ids=["clean", "title", "padded title", "empty columns", "joined"],
)
def test_tables_as_spreadsheets_save_them(read, cells, delimiter):
    assert values(read("a.csv", saved(cells, delimiter=delimiter))) == ROWS
    assert values(read("a.tsv", saved(cells, delimiter=delimiter, quoting=csv.QUOTE_ALL))) == ROWS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sep=;\na;b\n1,5;2\n", {"a": "1,5", "b": "2"}),
        ('a, b\n1, "x, y"\n', {"a": "1", "b": "x, y"}),
        ("a,b\n1, x\n", {"a": "1", "b": " x"}),
        (",a\n0,x\n", {"column 1": "0", "a": "x"}),
        ("Asked,,Given\na,b,c\n1,2,3\n", {"a": "1", "b": "2", "c": "3"}),
        ("prompt\nOne; two\n", {"prompt": "One; two"}),
    ],
)
def test_headers_and_delimiters(read, text, expected):
    assert values(read("a.csv", text)) == [expected]


@pytest.mark.parametrize(
    "cells", [['"Open', "plain", 'shut"'], ['"Jaws" is good', "x"], ['"Never closed', "x"], ['"Hi"', 'a "b"'], ['"Hi"']]
)
def test_stray_quotes_in_tsv_are_text(read, cells):
    text = "id\ttext\r\n" + "".join(f"{n}\t{cell}\r\n" for n, cell in enumerate(cells))
    assert [row["text"] for row in values(read("a.tsv", text))] == cells


@pytest.mark.parametrize("text", ["1\tgood\n2\tbad\n", "Who won?\tAnn\nWho lost?\tBo\n", "Nice\tyes\nGreat\tyes\n"])
def test_a_table_without_a_header_needs_names(read, text):
    with pytest.raises(UserError, match=r"(?s)line 1: this looks like a row.*data\.header"):
        read("a.tsv", text)
    expected = [dict(zip("ab", line.split("\t"), strict=True)) for line in text.splitlines()]
    assert values(read("a.tsv", header=("a", "b"))) == expected
    assert values(read("a.txt", "A\tB\n" + text, header=("a", "b"))) == expected


def test_bad_rows_are_named_by_their_first_line(read):
    rows = read("a.csv", 'a,b\n"x\ny",1\n\nHi, you,2\nalone\nTotal,3\nz,4\nTotal,10\n')
    faults = [(row.origin[-1], row.fault and row.fault[:21]) for row in rows]
    assert faults[:3] == [("2", None), ("5", "this row has 3 cells "), ("6", "this row has 1 cells ")]
    assert faults[3:] == [("7", None), ("8", None), ("9", "this is a spreadsheet")]


def test_a_given_delimiter_wins(read):
    assert values(read("a.csv", "a:b\n1,2:3\n", delimiter=":")) == [{"a": "1,2", "b": "3"}]
    assert values(read("a.txt", "a\tb\n1\t2\n", delimiter=r"\t")) == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a,a\n1,2\n", "two columns are named 'a'"), ('a,b\n1,"x\n2,y\n', "line 2: a cell opens"), ("a,b\n", "no rows")],
)
def test_an_unreadable_table_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", text)
