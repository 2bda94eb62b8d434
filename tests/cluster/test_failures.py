import os
import re
import signal
import time

import pytest

from support.layouts import layouts
from support.processes import wait_until
from support.runs import REWARD

pytestmark = pytest.mark.ranks

SETTINGS = ["train.steps=4", "algorithm.kl.coef=0.1"]
TWO = "cluster.processes=2"
# In step 3, rank 0 does one thing and rank 1 another.
SPLIT_REWARD = """
import os, pathlib, signal, time
def linger():
    pathlib.Path("lingering-" + os.environ.get("RANK", "0")).write_text(str(os.getpid()))
    time.sleep(1000)
def ignore_everything():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(1000)
def fail():
    raise RuntimeError("the cause")
def score(completions, trainer_state):
    if trainer_state.global_step == 2:
        {} if os.environ.get("RANK", "0") == "0" else {}
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""
IN_A_LAYER = """
import itertools, os, signal, torch
from transformers.models.llama.modeling_llama import LlamaMLP
calls, call = itertools.count(1), LlamaMLP.__call__
def fail(error):
    raise error
def faulty(module, states):
    in_step_2 = os.path.exists("run/metrics.jsonl") and os.path.getsize("run/metrics.jsonl")
    if os.environ["RANK"] == "1" and in_step_2 and states.requires_grad and next(calls) == 1:
        {}
    return call(module, states)
LlamaMLP.__call__ = faulty
"""
MOVABLE_CLOCK = """
import pathlib, time, types
from rlhf.cluster import stalls
stalls.time = types.SimpleNamespace(time=lambda: time.time() + 60 * int(pathlib.Path("ahead").read_text()))
"""


def lingering(runner, rank):
    path = runner.path / f"lingering-{rank}"
    wait_until(lambda: path.exists() and path.read_text())
    return int(path.read_text())


def assert_goes_on(runner, *layout):
    runner.set_reward(REWARD)
    runner.launch(*SETTINGS, *layout).assert_same_run(runner.launch(*SETTINGS, *layout, name="unbroken"))


@layouts("fsdp", "zero3")
def test_a_failed_reward_stops_a_busy_rank_and_the_last_step_is_saved(runner, layout):
    runner.set_reward(SPLIT_REWARD.format("linger()", "fail()"))
    launch = runner.start(*SETTINGS, *layout)
    assert launch.wait() == 1
    assert re.findall("^Error: .{0,23}", launch.err, re.MULTILINE) == ["Error: Rank 1: reward.function"]
    assert "RuntimeError: the cause" in launch.err
    assert "src/rlhf" not in launch.err
    assert runner.folder().checkpoints() == ["step-2"]
    assert_goes_on(runner, *layout)


def test_a_rank_that_cannot_be_interrupted_is_not_waited_for(runner):
    runner.set_reward(SPLIT_REWARD.format("ignore_everything()", "fail()"))
    launch = runner.start(*SETTINGS, TWO, before="from rlhf.cluster import watch; watch._SECONDS_TO_MEET = 1")
    assert launch.wait() == 1
    assert launch.err.count("Error: Rank") == 1
    assert "RuntimeError: the cause" in launch.err


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ("fail(ZeroDivisionError('the cause'))", "ZeroDivisionError: the cause"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "Rank 1 died in step 2/4: update"),
    ],
)
@layouts("fsdp on three", "zero3")
def test_a_failure_among_collectives_is_the_one_shown(runner, layout, fault, shown):
    launch = runner.start(*SETTINGS, *layout, "checkpoint.every=1", before=IN_A_LAYER.format(fault))
    assert launch.wait() == 1
    assert launch.err.count(shown) == 1
    assert set(re.findall(r"Error: Rank (\d)", launch.err)) == {"1"}
    assert "gloo" not in launch.err
    assert runner.folder().checkpoints() == ["step-1"]


def test_a_mistake_that_every_rank_finds_is_shown_once(runner):
    launch = runner.start(TWO, "data.train=missing.jsonl")
    assert launch.wait() == 1
    assert launch.err.count("there is no file missing.jsonl") == 1
    assert "Traceback" not in launch.err


@pytest.mark.parametrize(
    ("number", "target"),
    [
        (signal.SIGTERM, "launcher"),
        (signal.SIGUSR1, "launcher"),
        (signal.SIGUSR2, "rank"),
        (signal.SIGINT, "all"),
        (signal.SIGTERM, "all"),
    ],
)
def test_a_signal_to_any_process_abandons_the_rollout_and_saves(runner, number, target):
    runner.set_reward(SPLIT_REWARD.format("linger()", "linger()"))
    launch = runner.start(*SETTINGS, TWO)
    _, rank = (lingering(runner, index) for index in range(2))
    os.kill({"launcher": launch.pid, "rank": rank, "all": -launch.pid}[target], number)
    assert launch.wait() == 128 + number
    assert re.findall("^Error: .*", launch.err, re.MULTILINE) == [f"Error: Stopped by {number.name}."]
    assert "run the same command" in launch.err
    assert runner.folder().checkpoints() == ["step-2"]


@layouts("fsdp", "zero3")
def test_a_signal_among_collectives_waits_for_the_end_of_the_pass(runner, layout):
    launch = runner.start(*SETTINGS, *layout, before=IN_A_LAYER.format("signal.raise_signal(signal.SIGTERM)"))
    assert launch.wait() == 128 + signal.SIGTERM
    assert runner.folder().checkpoints() == ["step-1"]
    assert_goes_on(runner, *layout)


def test_a_second_ctrl_c_and_a_killed_launcher_leave_no_process(runner):
    runner.set_reward(SPLIT_REWARD.format("linger()", "ignore_everything()"))
    for name, numbers, status in [("a", [signal.SIGINT] * 2, 130), ("b", [signal.SIGKILL], -9)]:
        (runner.path / "lingering-0").unlink(missing_ok=True)
        launch = runner.start(*SETTINGS, TWO, name=name)
        lingering(runner, 0)
        for number in numbers:
            time.sleep(0.3)  # signals of one kind that are pending together count as one
            os.kill(launch.pid, number)
        assert launch.wait() == status


def set_clock_ahead(runner, minutes):
    (runner.path / "ahead.new").write_text(str(minutes))
    (runner.path / "ahead.new").replace(runner.path / "ahead")


def test_a_stall_says_which_rank_is_where_and_may_end_the_run(runner):
    runner.set_reward(SPLIT_REWARD.format("None", "linger()"))
    set_clock_ahead(runner, 0)
    launch = runner.start(*SETTINGS, "cluster.processes=3", "cluster.timeout_minutes=60", before=MOVABLE_CLOCK)
    lingering(runner, 1)
    report = "\n  rank 0, 2: waiting for the others in step 3/4: reward\n  rank 1: busy in step 3/4: reward\n"
    for minutes in range(6, 60, 6):  # until the others have come to wait, and have said so
        set_clock_ahead(runner, minutes)
        time.sleep(1)
        if report in launch.err:
            break
    set_clock_ahead(runner, 120)
    assert launch.wait() == 1
    for kind in ("Warning", "Error"):
        assert re.search(rf"{kind}: No progress for [\d:]+\.{report}", launch.err)
    assert runner.folder().checkpoints() == ["step-2"]


def test_one_process_reports_a_stall_too_and_may_take_its_time_to_save(runner):
    runner.set_reward(SPLIT_REWARD.format("linger()", "None"))
    set_clock_ahead(runner, 0)
    slow_save = """
from rlhf.cluster import watch
from rlhf.storage.run_folder import RunFolder
watch._SECONDS_TO_MEET, RunFolder.sync = 2, lambda _: time.sleep(3)
"""
    launch = runner.start(*SETTINGS, "cluster.timeout_minutes=60", before=MOVABLE_CLOCK + slow_save)
    lingering(runner, 0)
    set_clock_ahead(runner, 61)
    assert launch.wait() == 1
    assert "rank 0: busy in step 3/4: reward" in launch.err
    assert runner.folder().checkpoints() == ["step-2"]


def test_a_full_disk_under_one_rank_leaves_the_checkpoint_before(runner):
    fills = """
import errno, os
from torch.distributed.checkpoint import FileSystemWriter
write = FileSystemWriter.write_data
def filling(writer, *arguments):
    if os.environ["RANK"] == "1" and "step-4" in str(writer.path):
        raise OSError(errno.ENOSPC, "No space left on device")
    return write(writer, *arguments)
FileSystemWriter.write_data = filling
"""
    launch = runner.start(*SETTINGS, TWO, "checkpoint.every=2", "checkpoint.keep=1", before=fills)
    assert launch.wait() == 1
    assert launch.err.count("step-4: No space left on device.\nMake room") == 1
    assert runner.folder().checkpoints() == ["step-2"]
    assert_goes_on(runner, TWO)


def test_a_second_run_in_the_folder_is_refused(runner):
    runner.set_reward(SPLIT_REWARD.format("linger()", "linger()"))
    runner.start(*SETTINGS, TWO)
    lingering(runner, 0)
    second = runner.start(*SETTINGS, TWO)
    assert second.wait() == 1
    assert "in use by another run" in second.err


def test_a_signal_that_comes_as_the_ranks_finish_still_ends_a_sweep(runner):
    late = """
import os, signal
from rlhf.train import assembly
run = assembly.run
assembly.run = lambda *arguments: (run(*arguments), os.kill(os.getppid(), signal.SIGTERM)) and None
"""
    launch = runner.start(TWO, "-m", "seed=0,1", before=late)
    assert launch.wait() == 128 + signal.SIGTERM
    assert sorted(path.name for path in (runner.path / "run").iterdir()) == ["multirun.yaml", "seed=0"]
