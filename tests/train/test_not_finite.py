import math

import pytest
import torch
import torch.distributed.checkpoint as dcp

from rlhf.errors import UserError
from rlhf.strategies import state
from support.damage import contents, drop_checksums
from support.layouts import case

SFT = ["algorithm=sft", "checkpoint.every=1", "checkpoint.keep=1", "model.gradient_checkpointing=false"]
# After its second step, the last rank spoils one number of its own part of a tensor.
SPOIL = """
import os
from rlhf.strategies.learner import TorchLearner
step, calls = TorchLearner.step, []
def spoiled(learner, lr):
    norm = step(learner, lr)
    calls.append(norm)
    if len(calls) == 2 and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        tensor = learner.state()[{key!r}]
        (tensor.to_local() if hasattr(tensor, "to_local") else tensor)[-1] = float({value!r})
    return norm
TorchLearner.step = spoiled
"""


@pytest.mark.parametrize(
    ("layout", "part", "value"), [case("single", "weight", "nan"), case("fsdp", "exp_avg_sq", "inf")]
)
def test_what_is_not_finite_is_never_saved(runner, layout, part, value):
    key = f"{part}/network.model.norm.weight"
    launch = runner.start(*SFT, *layout, before=SPOIL.format(key=key, value=value))
    assert launch.wait() == 1
    assert f"Training has diverged: {key} isn't finite" in launch.err
    assert "Traceback" not in launch.err
    assert runner.folder().checkpoints() == ["step-1"]
    assert not (runner.path / "run/model").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_old_checkpoint_that_is_not_finite_is_not_resumed(runner):
    run = runner.train(*SFT)
    tensors, checkpoint = run.state(), run.path / "checkpoints/step-2"
    tensors["exp_avg/network.model.norm.weight"][3] = math.nan
    dcp.save(tensors, checkpoint_id=checkpoint / "state", no_dist=True)
    drop_checksums(checkpoint / "manifest.json")
    before = contents(run.path)
    assert "its exp_avg/network.model.norm.weight isn't finite" in runner.error(*SFT, "train.steps=3")
    assert contents(run.path) == before


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("key", ["weight/w", "exp_avg/w", "ema/weight/w", "critic/weight/v", "kl/coef", "weight/limit"])
def test_only_a_buffer_may_be_infinite_and_nothing_may_be_nan(key, value):
    tensors = {"step/w": torch.ones(()), "critic/step/v": torch.ones(()), "weight/empty": torch.ones(0)}
    tensors |= {"weight/ids": torch.arange(3), key: torch.full((1000,), 3e38)}
    state.expect_finite_to_save(tensors)
    tensors[key][517] = value
    if key == "weight/limit" and math.isinf(value):
        state.expect_finite_to_save(tensors)
    else:
        with pytest.raises(UserError, match=f"{key} isn't finite"):
            state.expect_finite_to_save(tensors)
