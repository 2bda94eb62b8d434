"""A checkpoint as `model.path`."""

import shutil

import pytest

from support.layouts import layouts


@pytest.fixture
def earlier(runner):
    return runner.train(name="earlier")


def checkpoint_of(run):
    return f"model.path={run.path}/checkpoints/step-2"


@layouts("single", "fsdp")
def test_a_run_from_a_checkpoint_is_the_run_from_its_export_and_outlives_it(runner, earlier, layout):
    given, train = ["algorithm.kl.coef=0.1", *layout], runner.train if "strategy=single" in layout else runner.launch
    expected = train(f"model.path={earlier.path}/model", *given, name="expected")
    train(checkpoint_of(earlier), *given, "train.steps=1")
    shutil.rmtree(earlier.path)
    runner.folder().path.rename(runner.path / "moved")
    train(checkpoint_of(earlier) + "/", *given, name="moved").assert_same_run(expected)


def test_a_new_adapter_starts_from_the_checkpoint_of_another_at_full_precision(runner):
    earlier = runner.train("model.lora.rank=2", name="earlier")
    rounded = runner.train("model.lora.rank=2", "model.save_dtype=bf16", name="rounded")
    expected = runner.train(f"model.path={earlier.path}/model", "model.lora.rank=2", name="expected")
    runner.train(checkpoint_of(rounded), "model.lora.rank=2").assert_same_run(expected)


def test_a_checkpoint_is_evaluated_as_its_run_did_and_no_copy_is_left(runner):
    held_out = f"data.eval={runner.data}"
    earlier = runner.train(held_out, "train.steps=3", "train.eval_every=2", "checkpoint.every=2", name="earlier")
    (logged,) = [line for line in earlier.lines() if line["step"] == 2 and "eval/reward" in line]
    for _ in range(2):
        run = runner.train("algorithm=evaluate", checkpoint_of(earlier), held_out)
        assert [line["eval/reward"] for line in run.lines()] == [logged["eval/reward"]]
        assert not (run.path / "start").exists()


@pytest.mark.parametrize("more", [[], ["model.lora.rank=2"]])
def test_a_dry_run_exports_nothing(runner, more):
    earlier = runner.train(*more, name="earlier")
    run = runner.train(checkpoint_of(earlier), "dry_run=true")
    assert "checkpoints/step-2 has" in runner.out
    assert not run.path.exists()


def test_a_folder_keeps_the_start_that_its_run_had(runner, earlier):
    other = runner.train("seed=1", name="other")
    assert "reward" in runner.error(checkpoint_of(other), "reward.function.path=none.py:score")
    run = runner.train(checkpoint_of(earlier))
    run.assert_same_run(runner.train(f"model.path={earlier.path}/model", name="expected"))
    assert "didn't start from" in runner.error(checkpoint_of(other), "checkpoint.allow_changes=true")
    assert "didn't start from" in runner.error(checkpoint_of(earlier), name="earlier")
    shutil.rmtree(run.path / "checkpoints")  # an adapter would still need the start
    assert "didn't start from" in runner.error(checkpoint_of(other))
    assert (run.path / "start/model.safetensors").read_bytes() == (
        earlier.path / "model/model.safetensors"
    ).read_bytes()


def test_the_evaluation_of_one_checkpoint_does_not_pass_for_that_of_the_next(runner):
    earlier = runner.train("checkpoint.every=1", name="earlier")
    given = ["algorithm=evaluate", f"data.eval={runner.data}", f"model.path={(link := runner.path / 'best')}"]
    link.symlink_to(earlier.path / "checkpoints/step-1")
    runner.train(*given)
    link.unlink()
    link.symlink_to(earlier.path / "checkpoints/step-2")
    assert "model.checkpoint" in runner.error(*given)


def test_nothing_of_the_users_is_overwritten(runner, earlier):
    (runner.path / "run/start").mkdir(parents=True)
    assert "would be overwritten" in runner.error(checkpoint_of(earlier))


def test_a_damaged_checkpoint_is_refused(runner, earlier):
    (earlier.path / "checkpoints/step-2/description/config.json").write_text("{}")
    assert "can't start from" in runner.error(checkpoint_of(earlier))


def test_another_role_is_told_to_export_it(runner, earlier):
    reference = checkpoint_of(earlier).replace("model", "algorithm.reference", 1)
    assert "python -m rlhf.export" in runner.error(reference, "algorithm.kl.coef=0.1")
