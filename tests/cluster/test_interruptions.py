import itertools
import signal
import subprocess

import pytest

from rlhf.storage.run_folder import RunFolder
from rlhf.strategies.learner import TorchLearner
from rlhf.train import checkpoints
from support.runs import REWARD

SETTINGS = ["train.steps=4", "algorithm.mini_batches=2", "algorithm.kl.coef=0.1"]
WAITING_REWARD = """
import sys
def score(completions, trainer_state):
    if trainer_state.global_step == 2:
        print("waiting", flush=True)
        sys.stdin.read()
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


def signal_in(monkeypatch, owner, method, call, *signals):
    calls, original = itertools.count(1), getattr(owner, method)

    def signalled(*arguments):
        for number in signals if next(calls) == call else ():
            signal.raise_signal(number)
        return original(*arguments)

    monkeypatch.setattr(owner, method, signalled)


@pytest.mark.parametrize(
    ("owner", "method", "call", "number", "saved"),
    [
        (TorchLearner, "backward", 3, signal.SIGTERM, 1),  # step 2 hasn't touched the weights, so it is abandoned
        (TorchLearner, "backward", 4, signal.SIGUSR1, 2),  # it has, so it is finished
        (TorchLearner, "step", 3, signal.SIGUSR2, 2),
        (RunFolder, "log", 3, signal.SIGINT, 3),
        (checkpoints, "save_tensors", 1, signal.SIGTERM, 4),
    ],
)
def test_a_signal_saves_a_whole_step_and_the_run_goes_on(runner, monkeypatch, owner, method, call, number, saved):
    unbroken, handler = runner.train(*SETTINGS, name="unbroken"), signal.getsignal(number)
    with monkeypatch.context() as patch:
        signal_in(patch, owner, method, call, number, signal.SIGTERM)
        assert runner.main(runner.arguments(*SETTINGS)) == 128 + number
    assert f"Stopped by {number.name}" in runner.err
    assert "run the same command" in runner.err
    assert signal.getsignal(number) == handler
    assert runner.folder().checkpoints() == [f"step-{saved}"]
    runner.train(*SETTINGS).assert_same_run(unbroken)


def test_a_second_ctrl_c_stops_at_once_and_saves_no_half_step(runner, monkeypatch):
    signal_in(monkeypatch, TorchLearner, "backward", 4, signal.SIGINT, signal.SIGINT)
    assert runner.main(runner.arguments(*SETTINGS)) == 130
    assert runner.folder().checkpoints() == []


def test_a_live_run_keeps_its_folder_to_itself_until_it_is_terminated(runner):
    unbroken = runner.train(*SETTINGS, name="unbroken")
    runner.set_reward(WAITING_REWARD)
    pipe = subprocess.PIPE
    with subprocess.Popen(runner.command(*SETTINGS), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        assert b"waiting\n" in iter(process.stdout.readline, b"")
        runner.set_reward(REWARD)
        assert "in use by another run" in runner.error(*SETTINGS)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert runner.folder().checkpoints() == ["step-2"]
    runner.train(*SETTINGS).assert_same_run(unbroken)
