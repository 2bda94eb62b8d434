import json

import pandas as pd
import pytest

from rlhf.data.readers import json_files
from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.errors import UserError
from support.prepared import A, U, chat, shown

ROWS = [{"prompt": f"Q{n} é/", "completion": "007", "score": n, "turns": chat("a")} for n in range(12)]
FRAME = pd.DataFrame(ROWS)


def values(rows):
    return [row.values for row in rows]


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [range(12), range(30, 18, -1), list("abcdefghijkl")], ids=str)
def test_each_orient_of_pandas_gives_the_rows(read, orient, indent, index):
    assert values(read("a.json", FRAME.set_axis(index).to_json(orient=orient, indent=indent))) == ROWS


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("rows", [[{"q": "Q", "a": None}], [{"messages": chat("Q", "R")}], [{"input_ids": [1, 2]}] * 2])
def test_any_columns_and_a_single_row(read, orient, rows):
    assert values(read("a.json", pd.DataFrame(rows).to_json(orient=orient))) == rows


def test_bare_values_need_their_names(read):
    assert "name its 4 values with data.header" in read("a.json", FRAME.to_json(orient="values"))[0].fault
    assert values(read("a.json", header=tuple(FRAME))) == ROWS


@pytest.mark.parametrize(
    "document",
    [
        {"data": ROWS},
        {"object": "list", "data": ROWS, "errors": [], "links": [{"next": None}]},
        {"result": {"total": 12, "hits": ROWS}},
        {"test": ROWS[:1], "train": ROWS},
        FRAME.to_dict("list"),
    ],
    ids=",".join,
)
def test_rows_inside_an_object(read, document):
    rows = read("a.json", json.dumps(document))
    assert (values(rows), rows[1].origin) == (ROWS, "a.json, row 2")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "R")},
        {"prompt": chat("Q"), "completion": chat("Q", "R")[1:]},
        {"chosen": chat("Q")[0], "rejected": chat("S")[0]},
        {"input_ids": [1, 2], "tokens": ["a", "b"]},
        {"question": {"problem": "Q"}, "label": {"steps": [{"text": "S"}]}},
        {" Prompt": "Q", "data": [{"a": 1}]},
        {"talk": chat("Q", "R")},
    ],
    ids=",".join,
)
def test_a_file_of_one_row_stays_one_row(read, row):
    assert values(read("a.json", json.dumps(row))) == [row]


def test_named_columns_tell_a_row_from_a_table(prepare):
    row, named = {"q": "Q", "a": "R", "data": [{"b": 1}]}, {"prompt": "q", "completion": "a"}
    for document in (row, {"batch": [row]}, {"q": {"x": "Q"}, "a": {"x": "R"}}):
        assert shown(prepare(Demonstrations, [document], columns=named)) == [f"<s>{U}Q</s>{A}«R</s>»"]


def test_the_split_chooses_among_lists(prepare, caplog):
    document = {"easy": ROWS[:2], "hard": ROWS[:3]}
    with pytest.raises(UserError, match=r"several lists\. It has 'easy', 'hard'.*data\.split"):
        prepare(Demonstrations, [document])
    assert len(prepare(Demonstrations, [document], split="hard")) == 3
    assert len(prepare(Demonstrations, [ROWS[0] | document])) == 1
    assert "have a list 'easy' that looks like rows itself" in caplog.text
    assert len(prepare(Demonstrations, [ROWS[0] | document], split="easy")) == 2
    with pytest.raises(UserError, match="is one file, with no subsets or splits"):
        prepare(Demonstrations, ROWS, split="train")


@pytest.mark.parametrize(
    ("document", "message"),
    [({"data": []}, "has no rows"), ({"prompt": ["a", "b"], "completion": ["c"]}, "columns differ in length")],
)
def test_faults_are_named(read, document, message):
    with pytest.raises(UserError, match=message):
        read("a.json", json.dumps(document))


def test_a_table_may_be_larger_than_a_row_but_has_a_limit_too(read, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW_SIZE", 1 << 20)
    rows = [{"text": "x" * 100_000}] * 50
    assert values(read("a.json", pd.DataFrame(rows).to_json())) == rows
    monkeypatch.setattr(json_files, "MAX_OBJECT_SIZE", 2 << 20)
    with pytest.raises(UserError, match=r"over the limit.*lines=True"):
        read("a.json")
