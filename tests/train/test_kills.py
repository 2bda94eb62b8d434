import random

import pytest

from support.layouts import UNEVEN, case

SETTINGS = [*UNEVEN, "train.steps=8", "algorithm.kl.coef=0.3", "optimizer.schedule=cosine", "train.eval_every=2"]
# Time is counted in calls and returns, so that a seed always gives the same moments. The method's first call shows how
# long one takes, and the kill comes at a share of that into its second.
KILLER = """
import math, os, signal, sys
from rlhf import durable
from rlhf.train.checkpoints import Checkpoints
from rlhf.train.loop import TrainingLoop
from rlhf.storage.run_folder import RunFolder

def wrap(owner, name, share, victim):
    original = getattr(owner, name)
    events, moment = 0, 10 if name == "save_model" else math.inf  # which is called only once
    def count(frame, event, _):
        nonlocal events
        counted = any(part in frame.f_code.co_filename for part in ("/rlhf/", "/checkpoint/", "/shutil.py"))
        if counted and event in ("call", "return"):
            events += 1
            if events > moment:
                os.kill(victim(), signal.SIGKILL)
    def watched(*arguments):
        nonlocal events, moment
        sys.setprofile(count if os.environ.get("RANK", "0") == "0" else None)
        original(*arguments)
        if moment == math.inf:
            sys.setprofile(None)
            events, moment = 0, share * events
    setattr(owner, name, watched)

wrap({}, {!r}, {}, {})
"""
VICTIMS = ["lambda: 0", "os.getpid"]  # the whole process group, or one rank
LAYOUTS = ["single", "ddp on three", "fsdp", "zero2", "zero3 context"]


@pytest.mark.parametrize(("layout", "seed"), [case(name, seed) for seed, name in enumerate(LAYOUTS)])
def test_after_kills_at_random_moments_the_same_command_gives_the_unbroken_run(runner, layout, seed):
    settings = [*SETTINGS, *layout, f"data.eval={runner.data}", "checkpoint.every=1", "checkpoint.keep=1"]
    unbroken, draw = runner.launch(*settings, name="unbroken"), random.Random(seed)
    assert unbroken.steps()[-1]["kl"] > 0
    step, save = ("TrainingLoop", "_step"), ("Checkpoints", "_write")
    half_written = 0
    for method in [step, save, step, ("durable", "remove"), save, step, ("RunFolder", "save_model")]:
        launch = runner.start(*settings, before=KILLER.format(*method, draw.random(), draw.choice(VICTIMS)))
        assert launch.wait() == -9 or "killed by SIGKILL" in launch.err
        half_written += any(name.endswith(".partial") for name in runner.folder().checkpoints())
    assert half_written
    run = runner.launch(*settings)
    run.assert_same_run(unbroken)
    assert [line["step"] for line in run.steps()] == list(range(1, 9))
    assert run.checkpoints() == ["step-8"]
