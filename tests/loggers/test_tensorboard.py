import shutil

import pytest

from support.runs import read_jsonl

pytestmark = pytest.mark.monitoring


def scalars(run):
    """As TensorBoard reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def logged(run, is_wanted=lambda line: True):
    curves = {}
    for line in filter(is_wanted, read_jsonl(run.path / "metrics.jsonl")):
        for name in line.keys() - {"step"}:
            curves.setdefault(name, []).append((line["step"], pytest.approx(line[name], rel=1e-6)))
    return curves


def test_the_steps_that_are_due_and_every_evaluation_are_written(runner):
    settings = ["logger.tensorboard.every=4", "train.steps=5", f"data.eval={runner.data}", "train.eval_every=3"]
    run = runner.train("logger=[console,tensorboard]", *settings)
    assert scalars(run) == logged(run, lambda line: line["step"] in (1, 4, 5) or "time/eval" in line)
    assert [step for step, _ in scalars(run)["eval/reward"]] == [0, 3, 5]
    assert "step 2/5" in runner.out


@pytest.mark.parametrize("lost", ["checkpoints/step-4", "checkpoints"])
def test_no_step_is_shown_twice_after_a_crash(runner, lost):
    settings = ["logger=tensorboard", "checkpoint.every=2", f"data.eval={runner.data}"]
    run = runner.train(*settings, "train.steps=4")
    for name in ("model", lost):
        shutil.rmtree(run.path / name)
    (events,) = (run.path / "tensorboard").iterdir()
    events.write_bytes(events.read_bytes()[:-5])
    runner.train(*settings, "train.steps=3")
    assert scalars(run) == logged(run)
    assert [step for step, _ in scalars(run)["loss"]] == [1, 2, 3]


@pytest.mark.parametrize("more", [["cluster.processes=2", "strategy=ddp"], ["algorithm=generate"]])
def test_several_ranks_and_generate_write_one_file(runner, more):
    run = runner.launch("logger=tensorboard", *more)
    assert len(list((run.path / "tensorboard").iterdir())) == 1
    assert scalars(run) == logged(run)
    assert (run.path / "report.html").exists()
