import re
from collections import Counter

import pytest

from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.data.shapes.preferences import Pairs
from rlhf.errors import UserError
from support.prepared import A, U, chat, data_settings, sets_of, shown, written
from support.settings import job


@pytest.fixture
def source(tmp_path):
    def source(name, rows, replies=1):
        pairs = [{"prompt": f"{name}{n}", "completion": f"R{r}"} for n in range(rows) for r in range(replies)]
        return written(tmp_path / f"{name}.jsonl", pairs)

    return source


def load(**keys):
    return sets_of(Demonstrations, data_settings(**keys))


def prompts(examples):
    return [text.removeprefix("<s><|user|>").partition("</s>")[0] for text in shown(examples)]


def epochs(sets, count):
    order = sets.order(len(sets.train), seed=0)
    return [prompts(sets.train[row] for row in order.take()) for _ in range(count)]


def test_without_weights_an_epoch_has_every_row_once(source):
    (epoch,) = epochs(load(train=[source("x", 3), source("y", 2)]), 1)
    assert sorted(epoch) == ["x0", "x1", "x2", "y0", "y1"]


def test_weights_share_out_an_epoch_and_no_row_repeats_early(source):
    seen = epochs(load(train=[source("x", 30), source("y", 10)], weights=[1, 3]), 3)
    assert [Counter(prompt[0] for prompt in epoch) for epoch in seen] == [{"x": 10, "y": 30}] * 3
    counts = Counter(prompt for epoch in seen for prompt in epoch)
    assert counts == {f"x{n}": 1 for n in range(30)} | {f"y{n}": 9 for n in range(10)}


def test_a_weight_too_small_for_one_row_is_refused(source):
    with pytest.raises(UserError, match="source 2 would get none of 5 rows"):
        epochs(load(train=[source("x", 3), source("y", 2)], weights=[100, 1]), 1)


def test_each_source_has_its_own_shape_and_columns(source, tmp_path):
    table = written(tmp_path / "own.csv", "Q;R\n")
    listed = f"[{source('x', 1)},{{path:{table},header:[ask,say],columns:{{prompt:ask,completion:say}}}}]"
    assert prompts(sets_of(Demonstrations, job("algorithm=sft", f"data.train={listed}").data).train) == ["x0", "Q"]


def test_a_weight_for_each_source(source):
    with pytest.raises(UserError, match=r"data\.weights has 1 entries, and data\.train 2"):
        load(train=["x.jsonl", "y.jsonl"], weights=[1])


@pytest.mark.parametrize("weights", [None, [1, 1]])
@pytest.mark.parametrize("holdout", [0.2, 12])
def test_held_out_prompts_are_not_trained_on_with_any_reply(source, holdout, weights):
    sets = load(train=[source("x", 10, replies=3), source("y", 10, replies=3)], holdout=holdout, weights=weights)
    held, trained = prompts(sets.eval["eval/"]), {prompt for epoch in epochs(sets, 3) for prompt in epoch}
    assert (len(held), len(set(held)), len(trained)) == (12, 4, 16)
    assert trained.isdisjoint(held)


def test_a_holdout_beside_other_sets_and_one_too_large(source):
    sets = load(train=source("x", 10), eval={"hard": source("y", 5)}, holdout=3, eval_rows=2)
    assert {name: len(rows) for name, rows in sets.eval.items()} == {"eval/hard/": 2, "eval/holdout/": 2}
    assert len(sets.train) == 7
    with pytest.raises(UserError, match="leaves none of the 10 rows"):
        load(train=source("x", 10), holdout=10)


def test_rows_of_one_prompt_are_split_with_a_warning(source, caplog):
    sets = load(train=source("x", 1, replies=10), holdout=2)
    assert len({*shown(sets.train), *shown(sets.eval["eval/"])}) == len(sets.train) + 2 == 10
    assert "so many rows share a prompt" in caplog.text


def test_the_fingerprint_follows_the_rows_and_not_their_file(tmp_path):
    def fingerprint(name, text):
        return load(train=written(tmp_path / name, text)).fingerprint

    first = fingerprint("a.csv", "prompt,completion\nQ,R\n")
    assert fingerprint("b.jsonl", '{"completion": "R", "prompt": "Q"}') == first
    assert fingerprint("a.csv", "prompt,completion\nQ,S\n") != first


@pytest.mark.parametrize(
    ("asked", "replies"),
    [
        ("Is x{} red? ", ["It is", "It isn't", "No", "Not so"]),
        ("Name x{}\n", ["It is", "It isn't", "No", "Not so"]),
        ("The x{} is ", ["red", "up", "blue", "gone"]),
        (U + "x{}</s>" + A, ["Sure. It is", "Sure. No", "No", "Not so"]),
    ],
)
def test_pairs_whose_prompt_is_their_shared_start_are_held_out_together(tmp_path, asked, replies):
    rows = [
        {"chosen": asked.format(n) + replies[a], "rejected": asked.format(n) + replies[b]}
        for n in range(10)
        for a, b in ((0, 1), (1, 2), (2, 3))
    ]
    sets = sets_of(Pairs, data_settings(train=written(tmp_path / "rows.jsonl", rows), holdout=9))
    held, trained = ({*re.findall(r"x\d", "".join(shown(part)))} for part in (sets.eval["eval/"], sets.train))
    assert (len(held), len(trained)) == (3, 7)


def test_evaluation_rows_that_are_also_trained_on_are_counted(source, tmp_path, caplog):
    load(train=source("x", 5), eval=(held := source("y", 3)))
    assert "also trained on" not in caplog.text
    load(train=str(tmp_path / "*.jsonl"), eval={"own": held})
    assert "data.eval.own: 3 of its 3 rows have a prompt or document that is also trained on" in caplog.text


def test_a_prompt_is_held_out_as_text_and_as_a_chat_alike(tmp_path):
    rows = [{"prompt": f"x{n}", "chosen": "R", "rejected": "S"} for n in range(10)]
    rows += [{"chosen": chat(f"x{n}", "T"), "rejected": chat(f"x{n}", "V")} for n in range(10)]
    sets = sets_of(Pairs, data_settings(train=written(tmp_path / "rows.jsonl", rows), holdout=10))
    assert set(prompts(sets.train)).isdisjoint(prompts(sets.eval["eval/"]))
