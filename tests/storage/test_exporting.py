import os
import subprocess
import sys

import pytest

from rlhf.storage.exporting import without_importing_deepspeed

OURS = ("Device: ", "data.train: ", "Training for ", "Loaded ", "step ", "Saved ", "Done. ", "The model is in ")


@pytest.mark.deepspeed
def test_a_plain_run_and_its_export_print_nothing_of_the_libraries_that_are_installed(runner):
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    export = [sys.executable, "-m", "rlhf.export", "run/checkpoints/step-2", "out"]
    for command in (runner.command("algorithm=sft", "model.lora.rank=2"), export):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        assert [line for line in (done.stdout + done.stderr).splitlines() if not line.startswith(OURS)] == []


def test_deepspeed_can_be_imported_again_after_an_export(monkeypatch):
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    with without_importing_deepspeed(), pytest.raises(ImportError):
        import deepspeed  # noqa: F401
    assert "deepspeed" not in sys.modules
