import warnings

import pytest
import torch

from rlhf.errors import UserError
from support.settings import job

TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020)."


@pytest.mark.parametrize("overrides", [[], ["cluster.processes=1"], ["dry_run=true"]])
def test_gpus_whose_driver_is_too_old_stop_the_run(runner, monkeypatch, overrides):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(TOO_OLD, stacklevel=1)))
    message = runner.error(*overrides)
    assert "has 8 GPUs" in message
    assert TOO_OLD in message
    assert "CUDA_VISIBLE_DEVICES" in message


def test_a_node_without_the_gpus_that_were_asked_for_stops_the_run():
    with pytest.raises(UserError, match=r"cluster\.gpus_per_node=8, but rank 0 would run on the cpu"):
        job("cluster=slurm", "cluster.gpus_per_node=8").cluster.ranks()


@pytest.mark.parametrize("algorithm", ["grpo", "sft", "generate"])
def test_the_device_is_logged(runner, algorithm):
    runner.train(f"algorithm={algorithm}", "train.steps=1")
    assert runner.err.count("Device: cpu (") == 1
