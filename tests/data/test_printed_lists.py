from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.shapes.demonstrations import Demonstrations, Documents
from rlhf.data.shapes.preferences import Pairs
from rlhf.data.shapes.steps import LabelledSteps
from rlhf.data.values import parse_nested
from rlhf.errors import UserError
from support import templates
from support.prepared import chat, shown, written

SAID = "It's \"a\" ... array([1, 2]) }\n {'b': 1} \\ é"
CALLS = [{"name": "f", "arguments": {"a": [1, 2]}}, {"name": "g", "arguments": {"b": "x"}}]
CALLING = [*chat("Q"), {"role": "assistant", "content": None, "tool_calls": CALLS}, {"role": "tool", "content": "2"}]
THINKING = [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "R"}]


def offering(*properties):
    tools = [{"name": "f", "parameters": {"properties": each, "required": list(each)}} for each in properties]
    return [{"messages": CALLING, "tools": [{"type": "function", "function": tool}]} for tool in tools]


CASES = {
    "chats": (Demonstrations, [{"messages": chat("Q", SAID)}, {"messages": chat("Q", "R", SAID, "T")}]),
    "calls": (Demonstrations, [{"messages": CALLING, "tools": [{"name": "f"}, {"name": "g", "description": "G"}]}]),
    "tools": (Demonstrations, offering({"a": {"type": "string"}}, {"b": {"type": "string"}})),
    "schemas": (Demonstrations, offering({"a": {"type": "string"}}, {"a": {"type": "string", "enum": ["x"]}})),
    "parts": (Demonstrations, [{"messages": chat(THINKING[1:], THINKING)}]),
    "calls in a prompt": (Demonstrations, [{"prompt": CALLING, "completion": "R"}]),
    "compact JSON": (Demonstrations, [{"messages": chat('{"role":"user"}', '{"a":1}')}]),
    "history": (Demonstrations, [{"instruction": "Q", "output": "R", "history": [["a", SAID], ["c", "d"]]}]),
    "tokens": (Demonstrations, [{"input_ids": list(range(5, 60)), "labels": [-100] * 5 + list(range(10, 60))}]),
    "pairs": (Pairs, [{"chosen": chat("Q", SAID), "rejected": chat("Q", "R")}]),
    "steps": (LabelledSteps, [{"prompt": "Q", "completions": ["a", "b", SAID], "labels": [1, None, 0]}]),
    "documents": (Documents, [{"tokens": [5, 6, 70]}]),
}
WRITERS = {
    "datasets": lambda rows: Dataset.from_list(rows).to_csv("made.csv"),
    "datasets from JSONL": lambda rows: Dataset.from_json(written(Path("a.jsonl"), rows), cache_dir=".").to_csv(
        "made.csv"
    ),
    "pandas": lambda rows: pd.DataFrame(rows).to_csv("made.csv", index=False),
    "pandas from Arrow": lambda rows: Dataset.from_list(rows).to_pandas().to_csv("made.csv"),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("case", CASES)
def test_lists_in_a_csv_give_the_tokens_of_the_jsonl(prepare, tmp_path, case, writer):
    (kind, rows), tokenizer = CASES[case], templates.tokenizer("qwen2.5")
    WRITERS[writer](rows)
    found = prepare(kind, (tmp_path / "made.csv").read_text(), "rows.csv", tokenizer=tokenizer)
    assert shown(found, tokenizer) == shown(prepare(kind, rows, tokenizer=tokenizer), tokenizer)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        (Demonstrations, {"messages": chat("Q", "R") * 501}),
        (Demonstrations, {"input_ids": [5] * 1001}),
        (Demonstrations, {"prompt_ids": [5] * 1001, "completion_ids": [5] * 1001}),
        (Documents, {"tokens": [5] * 1001}),
        (Pairs, {"chosen": chat("Q", "R") * 501, "rejected": chat("Q", "S")}),
    ],
)
def test_a_list_that_numpy_abbreviated_is_refused(prepare, tmp_path, kind, row):
    WRITERS["datasets"]([row])
    with pytest.raises(UserError, match=r"line 2: .* NumPy printed with \.\.\. in place"):
        prepare(kind, (tmp_path / "made.csv").read_text(), "rows.csv")


def test_content_that_datasets_stored_as_json_is_refused(prepare, tmp_path):
    WRITERS["datasets from JSONL"]([{"messages": chat("Q", THINKING)}])
    with pytest.raises(UserError, match=r"line 2: .* Dataset.to_csv wrote as JSON text.*to_json or to_parquet"):
        prepare(Demonstrations, (tmp_path / "made.csv").read_text(), "rows.csv")


@pytest.mark.parametrize("reply", ["[1 2 3]", "[1 2 ... 9]", "['a' 'b']"])
def test_a_reply_that_looks_like_an_array_stays_text(prepare, reply):
    assert f"«{reply}</s>»" in shown(prepare(Demonstrations, f"prompt,completion\nQ,{reply}\n", "rows.csv"))[0]


@pytest.mark.parametrize("cell", ["['a' 'b'", "['a' 'b'] c", "[a b]", "{'a':None}", "[1] [2]", "[{'a': 'b' 'c'}]"])
def test_what_numpy_would_not_print_is_left_alone(cell):
    assert parse_nested(cell) == cell


@given(st.lists(st.tuples(st.text(), st.lists(st.integers(-99, 10**6))), min_size=2))
def test_any_printed_array_comes_back(pairs):
    printed = str(np.array([{"a": text, "b": np.array(numbers, int)} for text, numbers in pairs]))
    assert parse_nested(printed) == [{"a": text, "b": numbers} for text, numbers in pairs]
