import errno
import threading

import pytest

from rlhf.storage.background import BackgroundWrite
from rlhf.strategies import state
from rlhf.train.loop import TrainingLoop
from support.layouts import UNEVEN, layouts

BACKGROUND = ["checkpoint.background=true", "checkpoint.every=1"]
# Step 2's tensors are never written, and the run is killed once it has trained step 3.
KILLED_WHILE_WRITING = """
import os, signal, time
from rlhf.storage.background import BackgroundWrite
from rlhf.train.loop import TrainingLoop
write, step = BackgroundWrite._write, TrainingLoop._step
BackgroundWrite._write = lambda each, *rest: time.sleep(999) if each._path.name == "step-2" else write(each, *rest)
def killed(loop):
    step(loop)
    if loop.position.step == 3:
        os.kill(0, signal.SIGKILL)
TrainingLoop._step = killed
"""


def test_a_checkpoint_holds_its_own_step_although_training_has_gone_on(runner, monkeypatch):
    same = [*UNEVEN, "train.steps=3", "checkpoint.every=1", "checkpoint.keep=null", "algorithm.ema_decay=0.5"]
    waiting = runner.train(*same, name="waiting")
    stepped, write, step = threading.Semaphore(0), BackgroundWrite._write, TrainingLoop._step
    monkeypatch.setattr(BackgroundWrite, "_write", lambda *given: stepped.acquire(timeout=60) and write(*given))
    monkeypatch.setattr(TrainingLoop, "_step", lambda loop: (step(loop), loop.position.step > 1 and stepped.release()))
    run = runner.train(*same, *BACKGROUND)
    assert run.checkpoints() == ["step-1", "step-2", "step-3"]
    for number in (1, 2, 3):
        assert all(tensor.equal(waiting.state(number)[key]) for key, tensor in run.state(number).items())


@layouts("single", "ddp", "tensor sharded", "zero3")
def test_a_kill_during_the_write_leaves_the_checkpoint_before_it(runner, layout):
    same = [*UNEVEN, "train.steps=4", *layout, "checkpoint.keep=1"]
    assert runner.start(*same, *BACKGROUND, before=KILLED_WHILE_WRITING).wait() == -9
    assert runner.folder().checkpoints() == ["step-1", "step-2.partial"]
    run = runner.launch(*same, *BACKGROUND)
    assert "Resuming after step 1" in runner.err
    assert run.checkpoints() == ["step-4"]
    run.assert_same_run(runner.launch(*same, name="unbroken"))


def test_a_failed_write_ends_the_run_with_its_cause(runner, monkeypatch):
    create = state.FileSystem.create_stream

    def full(system, path, mode):
        if "step-1" not in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(system, path, mode)

    monkeypatch.setattr(state.FileSystem, "create_stream", full)
    assert "No space left on device" in runner.error("train.steps=4", *BACKGROUND, "checkpoint.keep=1")
    assert runner.folder().checkpoints() == ["step-1"]


def test_on_save_is_told_only_of_whole_checkpoints(runner):
    source = "class Check:\n    def on_save(self, step, path):\n        print('whole' * path.is_dir())\n"
    (runner.path / "check.py").write_text(source)
    runner.train(*BACKGROUND, "train.steps=3", "callbacks=[check.py:Check]")
    assert (runner.out + runner.err).count("whole\n") == 3


@pytest.mark.parametrize("keep", [1, 2])
def test_the_best_checkpoint_is_that_of_a_run_that_waits(runner, keep):
    same = [*UNEVEN, f"data.eval={runner.data}", "train.eval_every=1", "checkpoint.keep_best=eval/reward"]
    same.append(f"checkpoint.keep={keep}")
    runs = runner.train(*same, "checkpoint.background=true"), runner.train(*same, name="waiting")
    assert runs[0].checkpoints() == runs[1].checkpoints()
    assert len({(run.path / "checkpoints/best").resolve().name for run in runs}) == 1
