"""tests/stored/format-N.tar.gz holds a two-step run that the first release of that format wrote, with its inputs.

`unbroken/` in it is the same release's run of four steps. format-1-algorithms.tar.gz, which stored/write_runs.py
describes, holds the same for other kinds of algorithm, and format-1-lora.tar.gz for LoRA on other kinds of model.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rlhf import export
from rlhf.storage.exporting import write_model
from rlhf.storage.manifests import FORMAT_VERSION
from support.layouts import layouts
from support.processes import Launch
from support.runs import read_jsonl


def unpack(name, folder):
    with tarfile.open(Path(__file__).parents[1] / f"stored/{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, runner):
    unpack(f"format-{request.param}", runner.path)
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


def resumed(runner, algorithm):
    unpack("format-1-algorithms", runner.path)
    assert runner.main([f"recipe={algorithm}/config.yaml", "train.steps=4"]) == 0, runner.err
    return runner.folder(algorithm), runner.folder(f"{algorithm}-unbroken")


@pytest.mark.parametrize("algorithm", ["ppo", "dapo", "iterative_dpo", "sft", "dpo", "kto", "reward_model"])
def test_a_stored_run_of_each_kind_ends_as_its_own_release_would_have_ended_it(runner, algorithm):
    run, unbroken = resumed(runner, algorithm)
    assert "Resuming after step 2" in runner.err
    for ours, theirs in zip(run.steps(), unbroken.steps(), strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert [each["completion_ids"] for each in run.samples()] == [each["completion_ids"] for each in unbroken.samples()]
    for path in unbroken.path.rglob("model.safetensors"):
        weights = load_file(run.path / path.relative_to(unbroken.path))
        torch.testing.assert_close(weights, load_file(path), rtol=1e-4, atol=1e-5)


def test_a_stored_run_of_generate_goes_on_after_its_last_row(runner):
    ours, theirs = (read_jsonl(run.path / "outputs.jsonl") for run in resumed(runner, "generate"))
    assert [(line["completion"], line["reward"]) for line in ours] == [(x["completion"], x["reward"]) for x in theirs]


OLD_ADAPTERS = ["mixture", "named", "mamba", "gemma3", "qwen3_5"]
ADAPTER = "adapter/adapter_model.safetensors"


@pytest.mark.parametrize("name", OLD_ADAPTERS)
def test_a_stored_lora_run_goes_on_adapting_the_weights_that_it_began_with(runner, name):
    unpack("format-1-lora", runner.path)
    for steps in (3, 4):  # the second time from a checkpoint of this release
        assert runner.main([f"recipe={name}/config.yaml", f"train.steps={steps}"]) == 0, runner.err
        assert f"Resuming after step {steps - 1}" in runner.err
        assert "began under an earlier release" in runner.err
    torch.testing.assert_close(
        *(load_file(f"{name}{end}/{ADAPTER}") for end in ("", "-unbroken")), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("name", OLD_ADAPTERS)
def test_a_stored_lora_checkpoint_exports_as_the_adapter_that_it_is(runner, name):
    unpack("format-1-lora", runner.path)
    record = runner.path / name / "checkpoints/step-2/description/lora.json"
    settings = json.loads(record.read_text())
    record.write_text(json.dumps(settings | {"path": Path(settings["path"]).name}))  # the start has moved here
    write_model(record.parents[1], runner.path / "out")
    torch.testing.assert_close(load_file(f"out/{ADAPTER}"), load_file(f"{name}/{ADAPTER}"), rtol=0, atol=0)
    start = AutoModelForCausalLM.from_pretrained(Path(settings["path"]).name, dtype=torch.float32)
    merged = PeftModel.from_pretrained(start, f"{name}/adapter").merge_and_unload()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("out").state_dict(), merged.state_dict())
