"""What tests of engines share."""

import json

import torch

from support import oracle
from support.online_oracle import load

# Engines start as forks, with the imports done, and a tiny model takes several buckets.
QUICK = """
from rlhf.cluster import handles
from rlhf.generators import transfer
handles.START_METHOD, transfer.BUCKET_BYTES = "fork", 10_000
"""
NO_SYNC = """
from rlhf.rollout.engine_pool import EnginePool
load = EnginePool.load_weights
EnginePool.load_weights = lambda pool, policy: None if pool._policy else load(pool, policy)
EnginePool._sleep = lambda pool: None
"""
# An environment runs in its engine's process. This one kills that in the middle of a rollout, so many times.
DYING = """
import os, pathlib
from rlhf.agent import Environment, Step

class Game(Environment):
    def reset(self, task):
        self.label = task.label

    def step(self, action):
        for fuse in pathlib.Path(__file__).parent.glob(f"fuse-{self.label}-*"):
            fuse.unlink()
            os.kill(os.getpid(), 9)
        return Step("more", sum(map(str.isdigit, action)))
"""


def dying(runner):
    (runner.path / "game.py").write_text(DYING)
    game = ["environment=custom", f"environment.path={runner.path}/game.py:Game", "reward=environment"]
    limits = ["environment.max_turns=2", "environment.max_turn_tokens=4", "generator.max_new_tokens=20"]
    return [*game, *limits, "environment.concurrency=1"]


def lay_fuses(runner, label, count=1):
    for number in range(count):
        (runner.path / f"fuse-{label}-{number}").touch()


# Each episode notes when it is closed, and leaves a task behind that notes when its worker is.
TIDY = """
import asyncio, os, pathlib, signal, time
from rlhf.agent import Environment, Step

def note(name):
    with pathlib.Path(__file__).with_name(name).open("a") as file:
        file.write(".")

async def connection():
    try:
        await asyncio.sleep(999)
    finally:
        note("disconnected")
        {on_disconnect}

class Game(Environment):
    tasks = []

    async def reset(self, task):
        self.tasks[:] = self.tasks or [asyncio.create_task(connection())]

    def step(self, action):
        note("stepped")
        {on_step}
        return Step(reward=len(action), done=True)

    def close(self):
        note("closed")
"""


def tidy(runner, on_step="", on_disconnect=""):
    (runner.path / "game.py").write_text(TIDY.format(on_step=on_step, on_disconnect=on_disconnect))
    game = ["environment=custom", f"environment.path={runner.path}/game.py:Game", "reward=environment"]
    return [*game, "generator.placement=own", "train.steps=1"]


def notes(runner, *names):
    return [len(path.read_text()) if (path := runner.path / name).exists() else 0 for name in names]


# A reward, and so loaded in the engine. The second batch stops after a few tokens, until the first step's weights come.
_STALLING = """
import json, time
from rlhf.rollout.scheduler import Scheduler
from rlhf.rollout.worker import EngineWorker
from rlhf.train.update import Trainer

versions, steps, work, step, update = [], [], EngineWorker.work, Scheduler.step, Trainer.update

def noting(worker, stop_file, orders, version):
    versions.append(version)
    return work(worker, stop_file, orders, version)

def stalling(scheduler, advance):
    steps.extend(steps[:1])
    time.sleep(0.01) if len(steps) > 4 and versions[-1] == versions[0] else step(scheduler, advance)

def writing(trainer, groups, *others):
    logprobs = [branch.per_token["sampler_logprobs"].tolist() for group in groups for branch in group.branches]
    json.dump(logprobs, open("logprobs.json", "w"))
    return update(trainer, groups, *others)

EngineWorker.work, Scheduler.step, Trainer.update = noting, stalling, writing

def score(completions):
    steps.append(1)
    return [sum(map(ord, text)) % 5 for text in completions]
"""


def assert_responses_go_on_under_new_weights(runner, start, *settings, before=""):
    """The settings must have the engine decode 16 responses at a time, and any adapter's alpha equal its rank."""
    runner.set_reward(_STALLING)
    given = ["algorithm.max_staleness=1", "generator.max_new_tokens=12", "generator.eos_token_ids=[]", "train.steps=2"]
    given += ["checkpoint.every=1", "generator.max_gap=null", f"model.path={start}"]
    run = runner.launch(*settings, *given, before=before)
    old, new, state = load(start), load(start), run.state(step=1)
    for name, weight in new.named_parameters():
        key = f"weight/network.{name}"
        down, up = (state.get(key.removesuffix("weight") + f"lora_{side}.default.weight") for side in "AB")
        weight.data = state.get(key, weight.data) if down is None else weight.data + up @ down
    for sample, found in zip(run.samples()[16:], json.loads((runner.path / "logprobs.json").read_text()), strict=True):
        is_old, is_new = (
            oracle.logprobs(each, sample["prompt_ids"], sample["completion_ids"]).isclose(
                torch.tensor(found), atol=2e-4
            )
            for each in (old, new)
        )
        early = int(is_old.cumprod(0).sum())
        assert 0 < early < 12
        assert is_new[early:].all()
        assert sample["version"] == 0
