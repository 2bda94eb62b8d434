import json
import re

import pytest
from tokenizers import Tokenizer

from rlhf.data.shapes.demonstrations import Demonstrations, Documents
from rlhf.errors import UserError
from support import tiny
from support.prepared import A, U, chat, shown

ONE = f"<s>{U}Q</s>{A}«R</s>»"
TWO = f"{ONE}{U}S</s>{A}«T</s>»"
SYSTEM = {"role": "system", "content": "Be"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "R"}]


def ids(text):
    return tiny.tokenizer().encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "R"},
        {"prompt": chat("Q"), "completion": chat("Q", "R")[1:]},
        {"messages": chat("Q", "R")},
        {"messages": chat("Q", "R", "unanswered")},
        {"messages": chat("Q", "R"), "prompt": "Q", "answer": "7"},
        {"messages": json.dumps(chat("Q", "R"))},
        {"messages": chat("Q"), "response": "R"},
        {"messages": chat("Q")[0], "response": "R"},
        {"messages": [*chat("Q"), {"role": "assistant", "content": [{"type": "text", "text": "R"}]}]},
        {"input": "Q", "output": "R"},
        {"input": chat("Q", "R")},
        {"question": "Q", "answer": "R"},
        {"problem": "Q", "solution": "R", "answer": "7"},
        {"prompt": chat("Q"), "reward_model": {"ground_truth": "7"}, "extra_info": {"question": "?", "answer": "R"}},
        {"conversations": SHAREGPT},
        {"instruction": "Q", "input": "", "output": "R"},
        {"instruction": "", "input": "Q", "output": "R"},
        {"prompt": "Q", "chosen": chat("Q", "R"), "rejected": chat("Q", "X")},
        {" Prompt ": "Q", "COMPLETION": "R"},
        {"prompt": f"<s>{U}Q</s>{A}", "completion": "R"},
        {"prompt": f"{U}Q</s>{A}", "completion": "R</s>"},
        {"prompt": f"<s>{U}Q</s>{A}", "completion": chat("Q", "R")[1:]},
        {"prompt_ids": ids(f"<s>{U}Q</s>{A}"), "completion_ids": ids("R</s>")},
    ],
    ids=lambda row: ",".join(row),
)
def test_every_way_to_write_one_exchange(prepare, row):
    assert shown(prepare(Demonstrations, [row])) == [ONE]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": chat("Q", "R", "S", "T")}, TWO),
        ({"prompt": chat("Q", "R", "S"), "completion": "T"}, f"<s>{U}Q</s>{A}R</s>{U}S</s>{A}«T</s>»"),
        ({"instruction": "S", "output": "T", "history": [["Q", "R"]]}, f"<s>{U}Q</s>{A}R</s>{U}S</s>{A}«T</s>»"),
        ({"query": "S", "response": "T", "history": [["Q", "R"]]}, f"<s>{U}Q</s>{A}R</s>{U}S</s>{A}«T</s>»"),
        ({"instruction": "Q", "input": "I", "response": "R"}, f"<s>{U}Q\n\nI</s>{A}«R</s>»"),
        ({"prompt": [SYSTEM], "completion": chat("Q", "R")}, f"<s><|system|>Be</s>{ONE[3:]}"),
        ({"prompt": [SYSTEM, *chat("Q")], "chosen": chat("Q", "R")}, f"<s><|system|>Be</s>{ONE[3:]}"),
        ({"text": "Some"}, "<s>«Some</s>»"),
        ({"text": f"<s>{U}Q</s>{A}R</s>"}, f"<s>«{U}Q</s>{A}R</s>»"),
    ],
)
def test_longer_rows(prepare, row, expected):
    assert shown(prepare(Demonstrations, [row])) == [expected]


def test_the_last_turn_alone_or_those_of_some_weight(prepare):
    expected, messages = [f"<s>{U}Q</s>{A}R</s>{U}S</s>{A}«T</s>»"], chat("Q", "R", "S", "T")
    assert shown(prepare(Demonstrations, [{"messages": messages}], last_turn_only=True)) == expected
    for left_out in ({"weight": 0}, {"loss": False}, {"train": False}, {"training": False}):
        rows = [{"messages": [messages[0], messages[1] | left_out, *messages[2:]]}]
        assert shown(prepare(Demonstrations, rows)) == expected


@pytest.mark.parametrize("value", [json.dumps(chat("Q", "R")), "\n\nHuman: Q\n\nAssistant: R"])
def test_a_column_named_as_the_chat_is_never_read_as_plain_text(prepare, value):
    assert shown(prepare(Demonstrations, [{"talk": value}], columns={"messages": "talk"})) == [ONE]
    with pytest.raises(UserError, match="line 1: 'talk' must be a list of"):
        prepare(Demonstrations, [{"talk": "Q? R."}], columns={"messages": "talk"})


def test_a_token_that_merges_across_the_seam_is_trained(prepare):
    rows, keys = [{"prompt": "a", "completion": "b"}], {"chat_template": "none"}
    assert shown(prepare(Demonstrations, rows, **keys)) == ["<s>«ab</s>»"]
    without_bos = tiny.tokenizer()
    without_bos.backend_tokenizer.post_processor = None
    assert shown(prepare(Demonstrations, rows, tokenizer=without_bos, **keys)) == ["a«b</s>»"]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 5, 7, 2], "labels": [-100, -100, 7, 2]},
        {"input_ids": [1, 5, 7, 2], "completion_mask": [0, 0, 1, 1], "text": "unread"},
        {"input_ids": [1, 5, 7, 2], "assistant_masks": [False, False, True, True]},
        {"input_ids": [1, 5, 7, 2, 2, 2], "labels": [-100, -100, 7, 2, -100, -100], "attention_mask": [1] * 4 + [0, 0]},
        {"input_ids": [2, 1, 5, 7, 2], "loss_mask": [0, 0, 0, 1, 1], "attention_mask": [0, 1, 1, 1, 1]},
    ],
)
@pytest.mark.parametrize("kind", [Demonstrations, Documents])
def test_tokens_are_taken_as_they_are_and_an_eos_that_also_pads_is_trained(prepare, kind, row):
    ((group,),) = [example.groups for example in prepare(kind, [row])]
    assert (group.prompt_ids, group.branches[0].token_ids.tolist(), group.branches[0].mask) == ([1, 5], [7, 2], None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 5, 7], "labels": [5, 7, -100]}, "no shift"),
        ({"input_ids": [1, 5, 7], "labels": [1, 5]}, "one for each of the 3 tokens"),
        ({"input_ids": [1, 5000]}, "a token that the model lacks"),
        ({"input_ids": [1, 5], "labels": [-100, -100]}, "no token to learn from"),
        ({"prompt": [1, 5], "completion": "R"}, "mixes token ids with text"),
        ({"prompt": "Q", "completion": " "}, "'completion' is missing or empty"),
        ({"prompt": "Q", "completion": ["R", "S"]}, "'completion' must be text"),
        ({"prompt": chat("Q")}, "no assistant's turn"),
        ({"prompt": "Q", "text": "R"}, r"(?s)no completion column.*data\.columns\.text=text"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, "from 'narrator'"),
        ({"messages": [*chat("Q"), {"role": "assistant"}]}, "no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "hold images"),
    ],
)
def test_faults_are_named(prepare, row, message):
    with pytest.raises(UserError, match=message):
        prepare(Demonstrations, [row])


LONG = [
    {"prompt": "Q", "completion": "R"},
    {"prompt": "Q", "completion": "R" * 20},
    {"prompt": "Q" * 20, "completion": "R"},
]


def test_long_rows_are_dropped_and_counted(prepare, caplog):
    assert shown(prepare(Demonstrations, LONG, limit=16)) == [ONE]
    assert "2 of 3 rows are longer than 16 tokens and were dropped, the first at rows.jsonl, line 2" in caplog.text
    assert shown(prepare(Demonstrations, LONG, limit=7)) == [ONE]


def test_a_cut_is_counted_and_never_leaves_nothing_to_learn(prepare, caplog):
    assert shown(prepare(Demonstrations, LONG, limit=16, overlong="truncate")) == [ONE, f"<s>{U}Q</s>{A}«{'R' * 11}»"]
    assert "1 of 3 rows are longer than 16 tokens and were cut there" in caplog.text
    assert "1 of 3 rows have nothing to learn from in their first 16 tokens and were dropped" in caplog.text
    with pytest.raises(UserError, match="none is left"):
        prepare(Demonstrations, LONG[2:], limit=16, overlong="truncate")


def test_a_long_row_can_be_an_error(prepare):
    with pytest.raises(UserError, match="line 2: it has 26 tokens, over 16"):
        prepare(Demonstrations, LONG, limit=16, overlong="error", max_bad_share=1)


def test_a_long_document_is_split_and_each_token_is_trained_once(prepare, caplog):
    pieces = prepare(Documents, "0123456789\n\nxy\n", "rows.txt", limit=6)
    assert shown(pieces) == ["<s>«01234»", "<s>4«5678»", "<s>8«9</s>»", "<s>«xy</s>»"]
    assert "1 of 2 documents are longer than 6 tokens and were split" in caplog.text


@pytest.mark.parametrize("limit", range(2, 14))
def test_pieces_fit_any_limit(prepare, limit):
    groups = [piece.groups[0] for piece in prepare(Documents, [{"input": "<s>0123456789</s>"}], limit=limit)]
    assert [token for group in groups for token in group.branches[0].targets] == ids("0123456789</s>")
    assert max(len(group.sequence(group.branches[0])) for group in groups) <= limit


def test_alpacas_input_is_no_document(prepare):
    with pytest.raises(UserError, match="no text column"):
        prepare(Documents, [{"instruction": "Q", "input": "I", "output": "R"}])


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"prompt": chat("Q", "R"), "completion": "R"}, "ends in an assistant's turn"),
        ({"instruction": "Q", "output": "R" * 30, "prompt": "Q: " + "R" * 30}, "ends with its own reply"),
        ({"prompt": "Q" * 30, "completion": "Q" * 30 + " R"}, "starts with its whole prompt"),
    ],
)
def test_a_prompt_and_reply_that_overlap_are_reported(prepare, caplog, row, warning):
    prepare(Demonstrations, [row, row | {"prompt": "S"}])
    assert re.search(f"1 of 2 rows have a .*{warning}", caplog.text)


def test_a_row_of_30_megabytes_is_dropped_without_being_tokenised_whole(prepare, monkeypatch, caplog):
    for name in ("encode", "encode_batch"):

        def bounded(self, given, *more, real=getattr(Tokenizer, name), **options):  # noqa: B008
            longest = max(map(len, [given] if isinstance(given, str) else given))
            assert longest < 1_000_000, "the tokenizer would need over 100 bytes for each of these characters"
            return real(self, given, *more, **options)

        monkeypatch.setattr(Tokenizer, name, bounded)
    rows = [{"prompt": "Q", "completion": text} for text in [*"abcde", "ab cd " * 5_000_000]]
    assert len(prepare(Demonstrations, rows, limit=2048)) == 5
    assert "are longer than 2048 tokens and were dropped, the first at rows.jsonl, line 6" in caplog.text
