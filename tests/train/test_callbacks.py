"""The user's callbacks, and early stopping."""

from pathlib import Path

import pytest

from support.layouts import layouts
from support.runs import read_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"
MINE = """
import json, pathlib

def note(*event):
    with pathlib.Path(__file__).with_name("events.jsonl").open("a") as file:
        print(json.dumps(event), file=file)

class Diary:
    def on_step(self, step, metrics): note("step", step, metrics.pop("loss"))
    def on_evaluate(self, step, metrics): note("evaluate", step, metrics["eval/reward"])
    def on_save(self, step, folder): note("save", step, (folder / "manifest.json").is_file())

class AtStep:
    def on_step(self, step, metrics): return step == 2
class AtEvaluation:
    def on_evaluate(self, step, metrics): return step == 2
class AtSave:
    def on_save(self, step, folder): return step == 2
class AtOnce:
    def on_evaluate(self, step, metrics): return True
class Talkative:
    def on_step(self, step, metrics): return metrics
class Broken:
    def on_step(self, step, metrics): return 1 / (step - 2)
class Foreign:
    def on_step_end(self, args, state, control): pass
class Unsavable(AtStep):
    def state_dict(self): return {1, 2}
    def load_state_dict(self, state): pass
class Forgetful(AtStep):
    def state_dict(self): return 1
"""


@pytest.fixture
def own(runner):
    (runner.path / "mine.py").write_text(MINE)
    return lambda *names: f"callbacks=[{','.join(f'{runner.path}/mine.py:{name}' for name in names)}]"


@layouts("single", "fsdp")
def test_each_event_comes_once_and_in_order_until_a_callback_ends_the_run(runner, own, layout):
    train = runner.train if layout == ["strategy=single"] else runner.launch
    run = train(own("AtStep", "Diary"), f"data.eval={runner.data}", "train.steps=5", "checkpoint.every=1", *layout)
    before, first, second, after = run.lines()
    assert read_jsonl(runner.path / "events.jsonl") == [
        ["evaluate", 0, before["eval/reward"]],
        ["step", 1, first["loss"]],
        ["save", 1, True],
        ["step", 2, second["loss"]],
        ["evaluate", 2, after["eval/reward"]],
        ["save", 2, True],
    ]


@pytest.mark.parametrize(
    ("name", "setting"),
    [("AtStep", "seed=0"), ("AtEvaluation", "train.eval_every=2"), ("AtSave", "checkpoint.every=2")],
)
def test_true_gives_the_shorter_run_and_the_same_command_goes_on(runner, own, name, setting):
    given = [f"data.eval={runner.data}", setting]
    runner.train(*given, own(name), "train.steps=3").assert_same_run(runner.train(*given, name="short"))
    longer = runner.train(*given, "train.steps=3", name="short")
    runner.train(*given, own(name), "train.steps=3").assert_same_run(longer)


def test_a_run_that_is_cut_off_as_it_ends_still_ends_there(runner, own):
    given = [own("AtStep", "Broken"), "train.steps=4"]
    (runner.path / "mine.py").write_text(
        MINE.replace("on_step(self, step, metrics): return 1", "on_save(self, step, _): return 1")
    )
    runner.error(*given)
    assert len(runner.train(*given).steps()) == 2
    assert len(runner.train(*given).steps()) == 4


def test_only_true_ends_a_run_and_at_step_0_there_is_no_model(runner, own):
    assert len(runner.train(own("Talkative")).steps()) == 2
    run = runner.train(own("AtOnce"), f"data.eval={runner.data}", name="none")
    assert (run.steps(), (run.path / "model").exists()) == ([], False)


def test_a_failure_shows_the_users_frames_and_the_step_is_saved(runner, own):
    assert "return 1 / (step - 2)" in runner.error(own("Broken"), "train.steps=4")
    assert runner.folder().checkpoints() == ["step-2"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Foreign", "on_step_end would never be called"),
        ("Forgetful", "load_state_dict"),
        ("note", "never"),
        ("Unsavable", "what JSON holds"),
    ],
)
def test_a_class_that_would_not_work_is_refused_by_a_dry_run(runner, own, name, words):
    assert words in runner.error(own(name), "dry_run=true")


def test_the_examples_state_outlasts_a_resume(runner):
    given = [f"callbacks=[{EXAMPLES}/token_budget.py:TokenBudget]", "generator.max_new_tokens=50"]
    runner.train(*given)
    tokens = [line["response_tokens"] for line in runner.train(*given, "train.steps=20").steps()]
    assert sum(tokens[:-1]) < 2000 <= sum(tokens)


@pytest.mark.parametrize(("lower", "last"), [("null", 4), ("true", 2)])
def test_early_stopping_waits_for_its_patience_also_over_a_resume(runner, lower, last):
    runner.set_reward(
        "def score(completions, trainer_state):\n"
        "    return [[0, 1, 3, 3, 2, 9, 9][trainer_state.global_step]] * len(completions)"
    )
    given = [f"data.eval={runner.data}", "train.eval_every=1", "train.early_stopping.metric=eval/reward"]
    given += ["train.early_stopping.patience=2", f"train.early_stopping.lower_is_better={lower}"]
    runner.train(*given, "train.steps=1")
    for _ in range(2):
        run = runner.train(*given, "train.steps=6")
        assert (len(run.steps()), (run.path / "model/step.txt").read_text()) == (last, str(last))


def test_early_stopping_needs_a_metric_that_is_there(runner):
    assert "Set data.eval" in runner.error("train.early_stopping.metric=eval/reward")
    assert "Did you mean eval/reward?" in runner.error("train.early_stopping.metric=eval/rewards", "data.holdout=2")
    runner.train("data.holdout=2")
    assert "have no reward" in runner.error("train.early_stopping.metric=reward", "data.holdout=2", "train.steps=3")


def test_the_evaluation_at_the_end_of_a_piece_tries_no_patience(runner):
    runner.set_reward("def score(completions): return [0] * len(completions)")
    given = ["data.holdout=2", "train.eval_every=2", "train.early_stopping.metric=eval/reward"]
    runner.train(*given, "train.steps=1")
    assert len(runner.train(*given, "train.early_stopping.patience=2", "train.steps=9").steps()) == 4
