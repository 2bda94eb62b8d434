import struct

import pytest

from rlhf.data.shapes.preferences import LabelledReplies, Pairs
from rlhf.errors import UserError
from support import tiny
from support.prepared import A, U, branches, chat, shown

ASKED = f"<s>{U}Q</s>{A}"
PAIR = {"prompt": "Q", "chosen": "xy", "rejected": "xz"}


def packed(text):
    """As Compose-RL stores tokens."""
    ids = tiny.tokenizer().encode(text, add_special_tokens=False)
    return struct.pack(f"<{len(ids)}q", *ids)


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"question": "Q", "system": "", "chosen": "xy", "rejected": "xz"},
        {"instruction": "Q", "input": "", "chosen": "xy", "rejected": "xz"},
        {"prompt": chat("Q"), "chosen": chat("Q", "xy")[1:], "rejected": chat("Q", "xz")[1:]},
        {"chosen": chat("Q", "xy"), "rejected": chat("Q", "xz")},
        {"prompt": "Q", "chosen": chat("Q", "xy"), "rejected": chat("Q", "xz"), "messages": chat("Q", "xy")},
        {"chosen": "\n\nHuman: Q\n\nAssistant: xy", "rejected": "\n\nHuman: Q\n\nAssistant: xz"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "xy"},
            "rejected": {"from": "gpt", "value": "xz"},
        },
        {"prompt": packed(ASKED), "chosen": packed("xy</s>"), "rejected": packed("xz</s>")},
    ],
    ids=lambda row: ",".join(row),
)
def test_every_way_to_write_a_pair(prepare, row):
    (pair,) = prepare(Pairs, [row], "rows.parquet")
    assert shown([pair]) == [f"{ASKED}«xy</s>»", f"{ASKED}«xz</s>»"]
    (scored,) = prepare(Pairs, [row], "rows.parquet", is_for_scorer=True)
    assert shown([scored]) == [f"{ASKED}xy</s>«<unk>»", f"{ASKED}xz</s>«<unk>»"]
    assert scored.is_chat


def test_without_a_prompt_it_is_the_start_that_both_share(prepare):
    rows = [{"chosen": "It is red", "rejected": "It is up"}]
    assert shown(prepare(Pairs, rows)) == ["<s>It is «red</s>»", "<s>It is «up</s>»"]
    assert shown(prepare(Pairs, rows, is_for_scorer=True)) == ["<s>It is red«<unk>»", "<s>It is up«<unk>»"]
    rows = [{"chosen": packed(f"{ASKED}xy</s>"), "rejected": packed(f"{ASKED}xz</s>")}]
    assert shown(prepare(Pairs, rows, "rows.parquet")) == [f"{ASKED}x«y</s>»", f"{ASKED}x«z</s>»"]


def test_a_prompt_of_unknown_name_is_not_left_out_silently(prepare, caplog):
    prepare(Pairs, [{"chosen": "It is red", "rejected": "It is up"}])
    assert "no prompt" not in caplog.text
    prepare(Pairs, [{"task": "Q", "chosen": "red", "rejected": "up"}])
    assert "1 of 1 pairs have no prompt" in caplog.text


def test_whole_chats_are_trained_from_where_they_part(prepare):
    rows = [{"chosen": chat("Q", "R", "S", "x", "T", "y"), "rejected": chat("Q", "R", "S", "z")}]
    shared = f"{ASKED}R</s>{U}S</s>{A}"
    assert shown(prepare(Pairs, rows)) == [f"{shared}«x</s>»{U}T</s>{A}«y</s>»", f"{shared}«z</s>»"]


def test_rewards_and_margins(prepare):
    table = "prompt,chosen,rejected,chosen_reward,rejected_reward,margin\nQ,x,y,1.5,-2,0.25\nQ,x,z,1,0,\n"
    found = branches(prepare(Pairs, table, "rows.csv", needs_rewards=True, reads_margin=True))
    assert [branch.reward for branch in found] == [1.5, -2, 1, 0]
    assert [branch.numbers for branch in found] == [{"margin": 0.25}, {}, {}, {}]


def test_pairs_that_teach_nothing_are_dropped_and_counted(prepare, caplog):
    rows = [
        PAIR,
        PAIR | {"rejected": "xy"},
        PAIR | {"chosen": "xxxxy", "rejected": "xxxxz"},
        PAIR | {"chosen": "y" * 9},
    ]
    kept = prepare(Pairs, rows, limit=8, overlong="truncate")
    assert shown(kept[1:]) == [f"{ASKED}«yyy»", f"{ASKED}«xz</s>»"]
    assert "1 of 4 pairs have the same tokens on both sides and were dropped" in caplog.text
    assert "1 of 4 pairs have the same first 8 tokens on both sides and were dropped" in caplog.text
    assert "1 of 4 pairs are longer than 8 tokens and were cut there" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"rejected": None}, "'rejected' is missing"),
        ({"prompt": "Q", "better": "x", "worse": "y"}, r"(?s)no chosen column.*'better'.*data\.columns\.chosen"),
        ({"chosen": chat("Q", "x"), "rejected": chat("S", "y")}, "part at a turn that isn't the assistant's"),
        ({"chosen": chat("Q", "x"), "rejected": "y"}, "is a whole chat, and the other isn't"),
        ({"chosen": chat("Q", "x")[1:], "rejected": chat("Q", "y")[1:]}, "no prompt"),
    ],
)
def test_faulty_pairs_are_named(prepare, row, message):
    with pytest.raises(UserError, match=message):
        prepare(Pairs, [row])


@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"prompt": "Q", "completion": "R", "label": True}, 1),
        ({"input": "Q", "output": "R", "label": 0}, 0),
        ({"prompt": "Q", "completion": "R", "label": "FALSE"}, 0),
        ({"messages": chat("Q", "R"), "label": False}, 0),
        ({"instruction": "Q", "output": "R", "kto_tag": True}, 1),
    ],
)
def test_labelled_replies(prepare, row, label):
    for is_for_scorer, expected in ((False, f"{ASKED}«R</s>»"), (True, f"{ASKED}R</s>«<unk>»")):
        examples = prepare(LabelledReplies, [row], is_for_scorer=is_for_scorer)
        assert (shown(examples), branches(examples)[0].labels) == ([expected], [label])


def test_a_label_is_of_a_chats_last_turn(prepare):
    rows = [{"messages": chat("Q", "R", "S", "T"), "label": True}]
    assert shown(prepare(LabelledReplies, rows)) == [f"{ASKED}R</s>{U}S</s>{A}«T</s>»"]


@pytest.mark.parametrize(
    ("row", "label"),
    [({"text": "Good", "label": 0.75}, 0.75), ({"input": packed("<s>Good"), "label": struct.pack("<q", 1)}, 1)],
)
def test_a_classifier_reads_a_text_alone(prepare, row, label):
    examples = prepare(LabelledReplies, [row], "rows.parquet", is_for_scorer=True)
    assert (shown(examples), branches(examples)[0].labels) == (["<s>Good«<unk>»"], [label])


def test_a_classifier_never_leaves_out_a_reply_of_unknown_name(prepare):
    with pytest.raises(UserError, match=r"(?s)'reply'.*data\.columns\.completion=NAME.*data\.columns\.text=prompt"):
        prepare(LabelledReplies, [{"prompt": "Q", "reply": "R", "label": 1}], is_for_scorer=True)


@pytest.mark.parametrize("label", [2, -1, 0.5, "maybe", None])
def test_a_label_that_is_no_verdict_is_refused(prepare, label):
    with pytest.raises(UserError, match="line 1: 'label'"):
        prepare(LabelledReplies, [{"prompt": "Q", "completion": "R", "label": label}])


def test_an_empty_side_is_reported(prepare, caplog):
    assert len(prepare(Pairs, "prompt,chosen,rejected\nQ,,y\nQ,x,y\n", "rows.csv")) == 2
    assert "1 of 2 pairs have an empty reply on one side" in caplog.text
    prepare(Pairs, [{"chosen": chat("Q", "x"), "rejected": chat("Q", "")}])
    assert "1 of 1 pairs have an empty reply on one side" in caplog.text


def test_sides_that_may_only_number_the_replies_are_reported(prepare, caplog):
    prepare(Pairs, [PAIR, {"prompt": "Q", "chosen": 1, "rejected": 0}])
    assert "1 of 2 pairs have only a digit" in caplog.text
