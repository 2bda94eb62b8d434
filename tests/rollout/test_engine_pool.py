import collections
import os
import signal

import pytest

from support import tiny
from support.engines import NO_SYNC, QUICK, dying, lay_fuses, notes, tidy
from support.layouts import UNEVEN, case
from support.processes import wait_until
from support.replay import ADAM

pytestmark = pytest.mark.ranks

OWN = "generator.placement=own"


@pytest.mark.parametrize(
    ("layout", "family", "extra"),
    [
        case("single", "llama", "generator.engines=2"),
        case("single", "gpt2", "model.lora.rank=2"),
        case("single", "qwen2", "model.lora.rank=2 model.lora.quantize=true"),
        case("ddp", "phi with a head bias", "generator.engines=1"),
        case("fsdp", "qwen2_moe with a window", "generator.engines=3"),
        case("fsdp", "llama", "model.lora.rank=2"),
        case("zero2", "qwen2", ""),
        case("zero3", "llama", "model.lora.rank=2"),
    ],
)
def test_engines_get_every_update_and_sample_what_the_ranks_would(runner, layout, family, extra):
    sizes = {"hidden_size": 64, "intermediate_size": 128} if "quantize" in extra else {}
    settings = [*UNEVEN, f"model.path={tiny.save(family, runner.path / 'start', **sizes)}", *extra.split()]
    run = runner.launch(*settings, *layout, OWN, f"data.eval={runner.data}", before=QUICK)
    assert "hf engines" in runner.err
    run.assert_close_run(runner.train(*settings, f"data.eval={runner.data}", name="ranks"))


def test_a_resumed_run_sends_its_weights_before_it_samples(runner):
    whole = runner.train(*ADAM, "train.steps=3", name="whole")
    runner.train(*ADAM)
    runner.launch(*ADAM, "train.steps=3", OWN, before=QUICK).assert_close_run(whole)


def test_weights_that_have_not_changed_are_not_sent_again(runner):
    spy = """
import sys
from rlhf.generators.transfer import HostMemorySender
send = HostMemorySender.send_weights
HostMemorySender.send_weights = lambda sender: print("<sent>", file=sys.stderr) or send(sender)
"""
    settings = [*ADAM, "algorithm=ppo", "algorithm.critic.warmup_steps=2", "train.steps=4"]
    run = runner.launch(*settings, OWN, before=QUICK + spy)
    assert runner.err.count("<sent>") == 2  # before the first step, and after the third
    run.assert_close_run(runner.train(*settings, name="ranks"))


def test_an_engine_that_fails_to_take_weights_is_replaced(runner):
    fails_once = """
import pathlib
from rlhf.generators.hf import HFEngine
def take_weights(engine, bucket, plain=HFEngine.take_weights):
    if pathlib.Path("run/metrics.jsonl").exists() and pathlib.Path("run/metrics.jsonl").read_text():
        for fuse in pathlib.Path().glob("fuse-*"):
            fuse.unlink()
            raise RuntimeError("no room for the weights")
    plain(engine, bucket)
HFEngine.take_weights = take_weights
"""
    lay_fuses(runner, 0)
    run = runner.launch(*ADAM, OWN, before=QUICK + fails_once)
    assert "no room for the weights" in runner.err
    assert "It is restarted" in runner.err
    run.assert_close_run(runner.train(*ADAM, name="ranks"))


def test_stale_weights_stop_the_run_before_they_teach_it(runner):
    launch = runner.start(*ADAM, OWN, before=QUICK + NO_SYNC)
    assert launch.wait() == 1
    assert "its weights are stale or wrong" in launch.err
    assert (len(runner.folder().steps()), runner.folder().checkpoints()) == (1, ["step-1"])


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_killed_engine_costs_no_sample(runner, staleness):
    settings = [
        *dying(runner),
        *ADAM,
        OWN,
        "cluster.processes=2",
        f"algorithm.max_staleness={staleness}",
        "train.steps=3",
    ]
    settings += ["generator.max_gap=null"] if staleness else ["deterministic=true"]
    whole = runner.launch(*settings, name="whole", before=QUICK)
    lay_fuses(runner, whole.samples()[16]["label"])
    run = runner.launch(*settings, before=QUICK)
    assert not list(runner.path.glob("fuse-*"))
    assert [sample["label"] for sample in run.samples()] == [sample["label"] for sample in whole.samples()]
    assert "It is restarted" in runner.err
    if not staleness:
        run.assert_same_run(whole)


def test_restarts_are_bounded_and_an_error_in_an_engine_is_the_runs(runner):
    lay_fuses(runner, 3, count=3)
    launch = runner.start(*dying(runner), OWN, "generator.max_restarts=1", "train.steps=3", before=QUICK)
    assert launch.wait() == 1
    assert "generator.max_restarts=1 is used up" in launch.err
    assert len(list(runner.path.glob("fuse-*"))) == 1
    runner.set_reward("def score(completions): return 1 / 0")
    launch = runner.start("algorithm.max_staleness=1", name="other", before=QUICK)
    assert launch.wait() == 1
    assert 'reward.py", line 1' in launch.err
    assert "restarted" not in launch.err


ONE_SLOW_GROUP = """
import asyncio, contextlib, os, pathlib
from rlhf.agent import Environment, Step

class Game(Environment):
    async def reset(self, task):
        with contextlib.suppress(FileExistsError):
            os.symlink(str(task.label), "slow")
        self.is_slow = os.readlink("slow") == str(task.label)

    async def step(self, action):
        open("ended", "a").write("" if self.is_slow else ".")
        while self.is_slow and len(pathlib.Path("ended").read_text()) < 18:
            await asyncio.sleep(0.01)
        return Step(reward=os.getpid(), done=True)
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_work_goes_to_the_engine_that_has_room(runner, processes):
    (runner.path / "game.py").write_text(ONE_SLOW_GROUP)
    game = ["environment=custom", f"environment.path={runner.path}/game.py:Game", "reward=environment", OWN]
    sizes = ["environment.concurrency=2", "algorithm.group_size=2", "train.batch_size=10", "train.sample_groups=10"]
    run = runner.launch(
        *game, *sizes, "generator.engines=2", f"cluster.processes={processes}", "train.steps=1", before=QUICK
    )
    assert sorted(collections.Counter(sample["reward"] for sample in run.samples()).values()) == [2, 18]
    assert sorted(sample["label"] for sample in run.samples()) == sorted(2 * list(range(10)))


def test_each_engines_worker_is_closed_at_the_end(runner):
    runner.launch(*tidy(runner), "generator.engines=2", before=QUICK)
    assert notes(runner, "closed", "disconnected") == [16, 2]


def test_a_signal_closes_the_environments_that_an_engine_is_playing(runner):
    launch = runner.start(*tidy(runner, on_step="time.sleep(999)"), before=QUICK)
    wait_until(lambda: notes(runner, "stepped") == [16])
    os.kill(launch.pid, signal.SIGTERM)
    assert launch.wait() == 143, launch.err
    assert notes(runner, "closed", "disconnected") == [16, 1]


@pytest.mark.parametrize(("fate", "is_killed"), [("SIGSTOP", True), ("SIGKILL", False)])
def test_an_engine_that_is_stuck_or_dead_does_not_hold_up_the_end(runner, fate, is_killed):
    impatient = "from rlhf.rollout import shutdown\nshutdown.CLOSING_SECONDS = 1" if is_killed else ""
    runner.launch(*tidy(runner, on_disconnect=f"os.kill(os.getpid(), signal.{fate})"), before=QUICK + impatient)
    assert ("and are killed" in runner.err) == is_killed
    assert is_killed or notes(runner, "disconnected") == [1]


def test_generate_runs_on_engines_that_read_the_files(runner):
    run = runner.launch("algorithm=generate", OWN, "generator.engines=2")
    expected = runner.train("algorithm=generate", name="ranks")
    assert (run.path / "outputs.jsonl").read_text() == (expected.path / "outputs.jsonl").read_text()
