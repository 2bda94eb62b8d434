"""tests/stored/format-N.tar.gz holds a two-step run that the first release of that format wrote, with its inputs.

`unbroken/` in it is the same release's run of four steps.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlhf import export
from rlhf.train.manifests import FORMAT_VERSION
from support.layouts import layouts
from support.processes import Launch


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, runner):
    with tarfile.open(Path(__file__).parents[1] / f"stored/format-{request.param}.tar.gz") as archive:
        archive.extractall(runner.path, filter="data")
    return runner.folder()


@layouts("single", "fsdp", "zero3")
def test_a_stored_run_resumes_from_its_own_config(runner, stored, layout):
    runner.launches.append(launch := Launch(["recipe=run/config.yaml", "train.steps=4", *layout], runner.path, ""))
    assert launch.wait() == 0, launch.err
    assert "Resuming after step 2" in launch.err
    unbroken = runner.folder("unbroken")
    assert stored.samples() == unbroken.samples()
    torch.testing.assert_close(stored.weights(), unbroken.weights(), rtol=1e-4, atol=1e-6)


def test_a_stored_checkpoint_exports(stored):
    assert export.main(["run/checkpoints/step-2", "out"]) == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), stored.weights(), rtol=0, atol=0)
