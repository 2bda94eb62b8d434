import shutil

import pytest

from rlhf import export

# Evaluations, of ten prompts, get these rewards.
SCRIPTED = """
def score(completions, trainer_state):
    if len(completions) == 10:
        return [[9, 3, 5, 1, 5, 2, 7, 4][trainer_state.global_step]] * 10
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


@pytest.fixture
def settings(runner):
    runner.set_reward(SCRIPTED)
    return [f"data.eval={runner.data}", "train.eval_every=1", "checkpoint.keep=1", "checkpoint.keep_best=eval/reward"]


def best(run):
    return (run.path / "checkpoints/best").resolve().name


def test_the_best_step_outlasts_rotation_and_resuming_until_it_is_beaten(runner, settings):
    run = runner.train(*settings, "train.steps=4")
    assert (run.checkpoints(), best(run)) == (["best", "step-2", "step-4"], "step-2")
    assert export.main(["run/checkpoints/best", "out"]) == 0
    assert runner.train(*settings, "train.steps=5").checkpoints() == ["best", "step-2", "step-5"]
    run = runner.train(*settings, "train.steps=7")
    assert (run.checkpoints(), best(run)) == (["best", "step-6", "step-7"], "step-6")


def test_lower_may_be_better_and_the_choice_stays_when_no_longer_asked_for(runner, settings):
    assert best(runner.train(*settings, "train.steps=5", "checkpoint.lower_is_better=true")) == "step-3"
    assert runner.train("train.steps=6", "checkpoint.keep=1").checkpoints() == ["best", "step-3", "step-6"]


def test_a_metric_that_is_not_there_is_refused_before_training(runner, settings):
    assert "Did you mean eval/reward?" in runner.error(*settings, "checkpoint.keep_best=eval/rewards")
    assert runner.folder().steps() == []
    assert "Set data.eval" in runner.error("checkpoint.keep_best=eval/reward")


def test_a_copy_that_followed_the_link_goes_on(runner, settings):
    shutil.copytree(runner.train(*settings, "train.steps=4").path, "copy")
    assert runner.train(*settings, "train.steps=7", name="copy").checkpoints() == ["best", "step-6", "step-7"]
    assert "The best is step 6, but" in runner.err
