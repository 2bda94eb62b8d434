"""What tests of engines share."""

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
