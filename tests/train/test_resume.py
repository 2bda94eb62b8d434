import errno
import json
import shutil
import subprocess

import pytest

from rlhf.train import checkpoints
from support.runs import REWARD

FAILING_REWARD = """
import os, signal
def score(completions, trainer_state):
    if trainer_state.global_step == {done} and len(completions) {size}:
        {failure}
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


@pytest.fixture
def settings(runner):
    """Five steps over an epoch of three, whose last batch is short, with a reference and a decaying rate."""
    return [
        "train.steps=5",
        "algorithm.kl.coef=0.1",
        "optimizer.schedule=linear",
        f"data.eval={runner.data}",
        "train.eval_every=3",
    ]


@pytest.mark.parametrize(("done", "size"), [(2, "!= 10"), (3, "!= 10"), (3, "== 10"), (5, "== 10"), (0, "!= 10")])
def test_a_failed_reward_saves_the_last_step_and_the_run_goes_on_as_if_unbroken(runner, settings, done, size):
    unbroken = runner.train(*settings, name="unbroken")
    assert unbroken.steps()[2]["kl"] > 0
    runner.set_reward(FAILING_REWARD.format(done=done, size=size, failure="raise RuntimeError('down')"))
    assert "RuntimeError: down" in runner.error(*settings)
    assert runner.folder().checkpoints() == ([f"step-{done}"] if done else [])
    runner.set_reward(REWARD)
    runner.train(*settings).assert_same_run(unbroken)


def test_after_a_kill_the_same_command_gives_the_unbroken_run(runner, settings):
    settings = [*settings, "checkpoint.every=2", "algorithm.mini_batches=2"]
    unbroken = runner.train(*settings, name="unbroken")
    runner.set_reward(FAILING_REWARD.format(done=3, size="!= 10", failure="os.kill(os.getpid(), signal.SIGKILL)"))
    assert subprocess.run(runner.command(*settings), capture_output=True).returncode == -9
    assert (runner.folder().checkpoints(), len(runner.folder().steps())) == (["step-2"], 3)
    with (runner.path / "run/samples.jsonl").open("a") as samples:
        samples.write('{"step": 4, "gro')
    runner.set_reward(REWARD)
    runner.train(*settings).assert_same_run(unbroken)


def test_a_longer_run_goes_on_and_a_finished_one_does_nothing_more(runner):
    unbroken = runner.train("train.steps=4", name="unbroken")
    runner.train()
    runner.train("train.steps=4").assert_same_run(unbroken)
    assert runner.main([f"recipe={runner.path}/run/config.yaml"]) == 0
    assert runner.out == ""
    runner.folder().assert_same_run(unbroken)
    assert "is at step 4, past 3" in runner.error("train.steps=3")


def test_a_longer_decaying_schedule_is_recomputed_with_a_warning(runner):
    runner.train("optimizer.schedule=linear")
    run = runner.train("optimizer.schedule=linear", "train.steps=4")
    assert "recomputed for 4 steps" in runner.err
    assert [line["lr"] for line in run.steps()] == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])


def test_what_only_changes_the_speed_or_the_logs_may_differ(runner):
    runner.train()
    free = ["train.micro_batch_tokens=9", "generator=hf", "generator.max_rows=2", "strategy=single", "logger=[]"]
    run = runner.train("train.steps=3", *free, f"data.eval={runner.data}", "checkpoint.keep=1")
    assert [line["step"] for line in run.steps()] == [1, 2, 3]


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("optimizer.lr=0.5", "optimizer.lr: 0.001 -> 0.5"),
        ("seed=1", "seed: 0 -> 1"),
        ("generator.temperature=0.5", "generator.temperature: 1.0 -> 0.5"),
        ("reward.function.weight=2", "reward.function.weight: 1.0 -> 2.0"),
        ("algorithm.group_size=2", "algorithm.group_size: 4 -> 2"),
    ],
)
def test_any_other_change_is_refused_with_the_difference_unless_allowed(runner, change, shown):
    runner.train()
    before = (runner.path / "run/config.yaml").read_text()
    assert shown in runner.error("train.steps=3", change)
    assert (runner.path / "run/config.yaml").read_text() == before
    assert len(runner.train("train.steps=3", change, "checkpoint.allow_changes=true").steps()) == 3


def test_changed_data_is_refused(runner):
    runner.train()
    runner.data.write_text(runner.data.read_text().replace("Count to 3", "Count to 4"))
    assert "content of data.train" in runner.error("train.steps=3")


def test_rotation_and_saving_by_time(runner):
    assert runner.train("train.steps=11", "checkpoint.every=3").checkpoints() == ["step-11", "step-9"]
    timed = runner.train("train.steps=3", "checkpoint.every_minutes=1e-9", "checkpoint.keep=null", name="timed")
    assert timed.checkpoints() == ["step-1", "step-2", "step-3"]


def test_a_failed_save_leaves_the_checkpoint_before_it(runner, monkeypatch):
    settings, save = ["train.steps=4", "checkpoint.every=2", "checkpoint.keep=1"], checkpoints.save_tensors
    unbroken = runner.train(*settings, name="unbroken")

    def disk_fills(tensors, folder, alone):
        save(tensors, folder, alone)
        if "step-4" in folder.parent.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_tensors", disk_fills)
        assert "No space left" in runner.error(*settings)
    assert runner.folder().checkpoints() == ["step-2"]
    # What a kill in the middle of that save would have left.
    shutil.copytree(runner.path / "run/checkpoints/step-2", runner.path / "run/checkpoints/step-4.partial")
    run = runner.train(*settings)
    assert "Resuming after step 2" in runner.err
    assert run.checkpoints() == ["step-4"]
    run.assert_same_run(unbroken)


def test_a_checkpoint_of_a_newer_format_is_refused_and_not_taken_for_a_damaged_one(runner):
    run = runner.train("checkpoint.every=1")
    (run.path / "checkpoints/step-2/manifest.json").write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in runner.error("train.steps=3")
    assert run.checkpoints() == ["step-1", "step-2"]


def test_nothing_is_overwritten_that_cannot_be_resumed(runner):
    shutil.rmtree(runner.train().path / "checkpoints")
    assert "holds a trained model, but no checkpoint" in runner.error()
    (runner.path / "mine").mkdir()
    (runner.path / "mine/config.yaml").write_text("mine: 1")
    assert "would be overwritten" in runner.error(name="mine")
    (runner.path / "theirs/checkpoints/step-2").mkdir(parents=True)
    assert "would be overwritten" in runner.error(name="theirs")


def test_the_logs_of_another_run_without_a_checkpoint_are_set_aside(runner):
    run = runner.train()
    before = (run.path / "metrics.jsonl").read_text()
    for name in ("checkpoints", "model"):
        shutil.rmtree(run.path / name)
    assert len(runner.train("seed=1").steps()) == 2
    assert [path.read_text() for path in run.path.glob("abandoned-*/metrics.jsonl")] == [before]


def test_what_the_user_put_in_the_model_folder_stays(runner):
    model = runner.train().path / "model"
    for name in ("README.md", "generation_config.json"):
        (model / name).write_text("mine")
    runner.train()
    assert (model / "generation_config.json").read_text() == "mine"
    runner.train("train.steps=3")
    assert [(model / name).read_text() for name in ("README.md", "step.txt")] == ["mine", "3"]
