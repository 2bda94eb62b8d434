import csv
import io
import json
import re
import struct

import pytest

from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.data.shapes.prompts import Prompts
from rlhf.errors import UserError
from support import tiny
from support.prepared import A, U, chat, sets_of, shown, written
from support.settings import job

ROW = {"question": "Q", "answer": "R", "topic": "{x}", "score": 0.5}
TYPED = [
    "007",
    "NA",
    "1.50",
    "None",
    "null",
    "true",
    "{braces}",
    "${x}",
    "[1, 2]",
    '{"from": "A", "to": "B"}',
    " a, b ",
]


def table(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("template", "asked"),
    [("Say {}!", "Say Q!"), ("{{{prompt}}}", "{Q}"), ("{topic}: {question}", "{x}: Q"), ("{} {score:.2f}", "Q 0.50")],
)
def test_input_templates(prepare, template, asked):
    assert shown(prepare(Demonstrations, [ROW], input_template=template)) == [f"<s>{U}{asked}</s>{A}«R</s>»"]


def test_an_input_template_frames_a_chats_last_question_or_bare_text(prepare):
    rows = [{"messages": chat("Q", "R", "S", "T")}]
    assert shown(prepare(Demonstrations, rows, input_template="({})")) == [f"<s>{U}Q</s>{A}«R</s>»{U}(S)</s>{A}«T</s>»"]
    keys = {"input_template": "User: {}\nAssistant: ", "chat_template": "none"}
    assert shown(prepare(Demonstrations, [ROW], **keys)) == ["<s>User: Q\nAssistant: «R</s>»"]


def test_an_input_that_the_template_places_is_not_added_again(prepare):
    rows = [{"instruction": "Q", "input": "I", "output": "R"}]
    assert shown(prepare(Demonstrations, rows, input_template="{input}/{}")) == [f"<s>{U}I/Q</s>{A}«R</s>»"]


@pytest.mark.parametrize(
    ("template", "message"),
    [("Q", "0 places"), (r"{} in \boxed{}", "2 places"), ("{} {", "for a brace"), ("{} {x}", "no column 'x'")],
)
def test_a_faulty_input_template(prepare, template, message):
    with pytest.raises(UserError, match=message):
        prepare(Demonstrations, [ROW], input_template=template)


def test_a_chats_own_system_message_wins_and_then_the_rows(prepare):
    own = [{"role": "system", "content": "chat's"}, *chat("Q", "R")]
    rows = [{"messages": own, "system": "row's"}, {"messages": own[1:], "system": "row's"}, {"messages": own[1:]}]
    expected = [f"<s><|system|>{whose}</s>{U}Q</s>{A}«R</s>»" for whose in ("chat's", "row's", "run's")]
    assert shown(prepare(Demonstrations, rows, system_prompt="run's")) == expected


@pytest.mark.parametrize("key", ["system_prompt", "input_template"])
def test_framing_that_a_row_cannot_get_is_reported(prepare, caplog, key):
    assert shown(prepare(Demonstrations, [{"text": "T"}], **{key: "({})"})) == ["<s>«T</s>»"]
    assert f"don't get data.{key}" in caplog.text


@pytest.mark.parametrize(
    "text", [*TYPED[:4], *TYPED[5:], "Be brief, and don't guess.", '"Hi" means "hello"', "a=b: (c)", r"\neq", r"\${x}"]
)
def test_a_system_prompt_arrives_as_typed_on_the_command_line(tmp_path, text):
    path = written(tmp_path / "rows.jsonl", [ROW])
    settings = job("algorithm=sft", f"data.train={path}", f"data.system_prompt={text}").data
    assert shown(sets_of(Demonstrations, settings).train) == [f"<s><|system|>{text}</s>{U}Q</s>{A}«R</s>»"]


def test_an_input_template_and_columns_on_the_command_line():
    data = job("data.train=x.csv", r"data.input_template={}, please:\n", "data.columns.system=").data
    assert (data.input_template, data.columns.system) == ("{}, please:\n", "")
    assert job("""data.system_prompt='Don't, ever'""").data.system_prompt == "Don't, ever"


def test_text_stays_text(prepare):
    expected = [f"<s>{U}{text}</s>{A}«{text}</s>»" for text in TYPED]
    assert shown(prepare(Demonstrations, [{"prompt": text, "completion": text} for text in TYPED])) == expected
    rows = table(["prompt", "completion"], *zip(TYPED, TYPED, strict=True))
    assert shown(prepare(Demonstrations, rows, "rows.csv", input_template="{}")) == expected


def test_numbers_among_replies_arrive_as_written(prepare):
    rows = "".join(f'{{"prompt": "Q", "completion": {typed}}}\n' for typed in ("42", "1.50", "true", '"1/2"'))
    assert shown(prepare(Demonstrations, rows)) == [f"<s>{U}Q</s>{A}«{n}</s>»" for n in ("42", "1.50", "true", "1/2")]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_chat_in_a_tables_cell(prepare, spell):
    rows = table(["prompt", "completion"], [spell(chat("Q", "R", "S")), "T"])
    assert shown(prepare(Demonstrations, rows, "rows.csv")) == [f"<s>{U}Q</s>{A}R</s>{U}S</s>{A}«T</s>»"]


def test_a_broken_chat_is_not_taken_for_text(prepare):
    rows = table(["prompt", "completion"], [repr(chat("Q", "R", "S"))[:-5], "T"])
    with pytest.raises(UserError, match="must be a chat in valid JSON"):
        prepare(Demonstrations, rows, "rows.csv")


ASKED = f"<s>{U}Q</s>{A}"


@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"input": "Q", "label": "7"}, "7"),
        ({"context_messages": chat("Q")}, None),
        ({"data_source": "sums", "prompt": chat("Q"), "reward_model": {"style": "rule", "ground_truth": "7"}}, "7"),
        ({"prompt": struct.pack("<5q", *tiny.tokenizer().encode(ASKED[3:])), "verified_answer": "7"}, "7"),
        ({"messages": chat("Q", "R"), "ground_truth": "7"}, "7"),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: x", "rejected": "\n\nHuman: Q\n\nAssistant: y"}, None),
    ],
    ids=["OpenRLHF", "OpenRLHF's chats", "verl", "Compose-RL", "answered chat", "transcripts"],
)
def test_prompts_to_generate_from(prepare, row, label):
    (prompt,) = prepare(Prompts, [row], "rows.parquet")
    assert (tiny.tokenizer().decode(prompt.token_ids), prompt.label, prompt.columns) == (ASKED, label, row)


def test_a_template_that_names_the_prompts_column_keeps_the_input(prepare):
    rows = [{"instruction": "Q", "input": "I", "output": "R"}]
    assert shown(prepare(Demonstrations, rows, input_template="({instruction})")) == [f"<s>{U}(Q\n\nI)</s>{A}«R</s>»"]


@pytest.mark.parametrize("name", ["prompt", "question"])
def test_a_history_of_pairs_is_read_beside_any_prompt(prepare, name):
    def last(history):
        rows = [{name: "S", "response": "T", "history": past} for past in ([], history)]
        return shown(prepare(Demonstrations, rows))[-1]

    assert last([["Q", "R"]]) == f"{ASKED}R</s>{U}S</s>{A}«T</s>»"
    assert last(["edited"]) == last([[1, 2]]) == f"<s>{U}S</s>{A}«T</s>»"


def test_blank_template_arguments_are_none(prepare):
    assert shown(prepare(Demonstrations, [ROW | {"chat_template_kwargs": " "}])) == [f"{ASKED}«R</s>»"]


@pytest.mark.parametrize("kind", [Demonstrations, Prompts])
@pytest.mark.parametrize("prompt", [json.dumps(chat("Q")), "\n\nHuman: Q\n\nAssistant:"])
def test_a_chat_that_is_read_as_plain_text_is_reported(prepare, caplog, kind, prompt):
    prepare(kind, [ROW, ROW | {"question": prompt}])
    assert re.search(r"1 of 2 .* read as plain text, the first at rows\.jsonl, line 2", caplog.text)
