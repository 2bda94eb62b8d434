import pytest

from support.offline_oracle import Scorer, asked, check, ids, labelling
from support.runs import read_jsonl, write_jsonl

SOLUTIONS = [
    {"prompt": "One?", "answer": 1, "completions": ["good.", "wrong.", "so 1."]},
    {"prompt": "Two?", "answer": 2, "completions": ["good.", "better.", "so 2."]},
    {"prompt": "Three?", "answer": 3, "completions": ["none."]},
]
REWARD = """
import json
def score(prompts, completions):
    rewards = [float("wrong" not in text and any(map(str.isdigit, text))) for text in completions]
    with open("seen.jsonl", "a") as file:
        for line in zip(prompts, completions, rewards):
            print(json.dumps(line), file=file)
    return rewards
"""


def labelled(runner, rows, *settings, name="labels"):
    runner.set_reward(REWARD)
    data = write_jsonl(runner.path / "solutions.jsonl", rows)
    run = runner.train("algorithm=label_steps", f"data.train={data}", *settings, name=name)
    return read_jsonl(run.path / "outputs.jsonl")


@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_a_step_is_labelled_by_the_solutions_that_go_on_from_it_and_the_lines_train_a_prm(runner, model_folder, kind):
    lines = labelled(runner, SOLUTIONS, f"algorithm.labels={kind}")
    seen = iter(read_jsonl(runner.path / "seen.jsonl"))
    for row, line in zip(SOLUTIONS, lines, strict=True):
        shares, steps = [], row["completions"]
        for count in range(1, len(steps)):
            trials = [next(seen) for _ in range(8)]
            assert all(p == row["prompt"] and text.startswith("\n".join([*steps[:count], ""])) for p, text, _ in trials)
            assert len({text for _, text, _ in trials}) == 8
            shares.append(sum(reward for *_, reward in trials) / 8)
        _, whole, reward = next(seen)
        assert whole == "\n".join(steps)
        assert line == row | {"labels": [share > 0 if kind == "hard" else share for share in [*shares, reward]]}
    assert [bool(label) for label in lines[0]["labels"]] == [True, False, False]
    assert (lines[0]["labels"][0] < 1) == (kind == "soft")
    run = runner.learn("prm", f"data.train={runner.path}/labels/outputs.jsonl", "data.eval=null")
    check(run, Scorer.start(model_folder, True), labelling, lines)


def test_a_completion_is_cut_into_steps_and_the_batch_size_changes_nothing(runner):
    rows = [{"prompt": row["prompt"], "completion": ";;".join(row["completions"])} for row in SOLUTIONS]
    settings = ["algorithm.step_separator=;", "algorithm.labels=soft"]
    lines = labelled(runner, rows, *settings)
    assert [line["completions"] for line in lines] == [row["completions"] for row in SOLUTIONS]
    assert labelled(runner, rows, *settings, "train.batch_size=1", name="singly") == lines


def test_a_step_that_leaves_no_room_to_go_on_gets_no_label_and_is_not_trained_on(runner):
    limit = len(asked("One?") + ids("good.\n"))
    lines = labelled(runner, SOLUTIONS[:1], f"data.max_prompt_tokens={limit}")
    assert lines[0]["labels"] == [True, None, False]
    assert "1 steps get a label of null" in runner.err
    run = runner.train("algorithm=prm", f"data.train={runner.path}/labels/outputs.jsonl")
    assert run.steps()[0]["targets"] == 2


def test_it_needs_a_reward(runner):
    assert "needs a reward" in runner.error("algorithm=label_steps", "reward=[]")


def test_steps_stay_in_their_own_column_so_that_a_prm_finds_them(runner):
    rows = [{"prompt": row["prompt"], "steps": row["completions"]} for row in SOLUTIONS]
    labelled(runner, rows)
    run = runner.train("algorithm=prm", f"data.train={runner.path}/labels/outputs.jsonl", "train.steps=1")
    assert run.steps()[0]["targets"] == 7


def test_a_blank_completion_is_one_bad_step(runner):
    rows = [{"prompt": "One?", "completion": text} for text in ("1", " ", None)]
    assert [line["labels"] for line in labelled(runner, rows)] == [[True], [False], [False]]
    assert "2 of 3 rows have a blank solution" in runner.err
    assert runner.train("algorithm=prm", f"data.train={runner.path}/labels/outputs.jsonl").steps()[0]["targets"] == 3


@pytest.mark.ranks
def test_several_processes_write_the_same_labels(runner):
    alone = labelled(runner, SOLUTIONS, "algorithm.labels=soft")
    settings = ["algorithm=label_steps", "data.train=solutions.jsonl", "algorithm.labels=soft", "train.batch_size=2"]
    assert read_jsonl(runner.launch(*settings, "cluster.processes=3").path / "outputs.jsonl") == alone
