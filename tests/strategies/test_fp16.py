import math

import pytest
import torch

from rlhf.strategies import loss_scale
from rlhf.strategies.learner import TorchLearner
from support.layouts import layouts
from support.oracle import relative_error

SFT = ["algorithm=sft", "train.steps=1"]
FP16 = "strategy.precision=fp16"
TINY_LOSS = """
from rlhf.strategies.learner import TorchLearner
backward = TorchLearner.backward
TorchLearner.backward = lambda learner, loss, is_last: backward(learner, loss * {}, is_last)
"""


def gradient(run):
    """After one update, Adam's first moment is a tenth of the gradient."""
    return torch.cat([tensor.flatten() for key, tensor in run.state().items() if key.startswith("exp_avg/")])


@pytest.mark.parametrize("size", [1e-6, 1, 1e3], ids=["would underflow", "usual", "overflows"])
@layouts("single", "fsdp")
def test_the_gradient_is_near_that_of_fp32_whatever_its_size(runner, layout, size):
    run = runner.launch(*SFT, FP16, *layout, before=TINY_LOSS.format(size))
    exact = runner.launch(*SFT, name="exact", before=TINY_LOSS.format(size))
    assert 1e-5 < relative_error(gradient(run), gradient(exact)) < 0.02
    assert run.steps()[0]["skipped_updates"] == 0
    assert size == 1 or (run.state()["loss_scale"][0] < 2**16) == (size > 1)


@layouts("single", "ddp")
def test_a_resumed_run_has_the_scale_of_the_unbroken_one(runner, layout):
    grows_often = "from rlhf.strategies import loss_scale\nloss_scale._UPDATES_TO_GROW = 2\n" + TINY_LOSS.format(100)
    runner.launch(FP16, *layout, "train.steps=3", before=grows_often)
    runs = [runner.launch(FP16, *layout, "train.steps=6", before=grows_often, name=name) for name in ("run", "whole")]
    runs[0].assert_same_run(runs[1])
    assert runs[0].state()["loss_scale"].equal(runs[1].state()["loss_scale"])


def test_a_run_can_go_on_in_fp16_and_back(runner):
    for steps, precision in enumerate(["fp32", "fp16", "fp32"], 1):
        run = runner.train(f"train.steps={steps}", f"strategy.precision={precision}")
        assert ("loss_scale" in run.state()) == (precision == "fp16")
    assert all(line["grad_norm"] > 0 and line["sampler_gap"] < 0.01 for line in run.steps())


def test_a_gradient_that_is_never_finite_is_skipped_and_leaves_the_scale(runner, monkeypatch):
    backward = TorchLearner.backward
    monkeypatch.setattr(loss_scale, "_FIRST", 256.0)
    monkeypatch.setattr(
        TorchLearner,
        "backward",
        lambda each, loss, last: backward(each, loss * (math.nan if each.updates else 1), last),
    )
    run = runner.train("algorithm=sft", FP16, "train.steps=3")
    assert [line["skipped_updates"] for line in run.steps()] == [0, 1, 1]
    assert run.state()["loss_scale"].tolist() == [256, 1]


@pytest.mark.deepspeed
def test_deepspeed_refuses_it(runner):
    assert "Choose strategy=fsdp or ddp" in runner.error(FP16, "strategy=deepspeed")
