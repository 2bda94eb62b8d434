"""The failures are the system's own: a limit on the size of a file, and /dev/full."""

import resource
from contextlib import contextmanager
from pathlib import Path

import pytest

from rlhf import export
from support.damage import contents

SFT = ["algorithm=sft", "model.gradient_checkpointing=false"]
LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))"


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (SFT, "config.yaml"),
        (SFT, "metrics.jsonl"),
        (SFT, "samples.jsonl"),
        (["algorithm=rejection_sampling"], "rounds/round-1.jsonl"),
        (["algorithm=generate"], "progress.json"),
        (["algorithm=generate"], "outputs.jsonl"),
    ],
)
def test_a_full_disk_is_reported_with_the_file(runner, monkeypatch, settings, name):
    path, original = runner.path / "run" / name, Path.open

    def opened(self, mode="r", *rest, **options):
        is_full = str(self).removesuffix(".partial") == str(path) and mode in ("w", "a")
        return original(Path("/dev/full") if is_full else self, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", opened)
    assert f"Can't write {path}: No space left on device.\nMake room" in runner.error(*settings)


@pytest.mark.parametrize("size", [20_000, 100_000])
def test_a_checkpoint_that_cannot_be_written_is_named_and_the_one_before_stays(runner, size):
    folder = runner.train(*SFT).path / "checkpoints"
    before = contents(folder)
    with files_up_to(size):
        message = runner.error(*SFT, "train.steps=3")
    assert f"Can't write {folder}/step-3: File too large at {folder}/step-3.partial/state/__0_0.distcp" in message
    assert contents(folder) == before


@pytest.mark.ranks
def test_ranks_name_the_cause_too(runner):
    runner.train(*SFT)
    launch = runner.start(*SFT, "train.steps=3", "cluster.processes=2", before=LIMIT)
    assert launch.wait() == 1
    assert launch.err.count("step-3: File too large at") == 1
    assert runner.folder().checkpoints() == ["step-2"]


@pytest.mark.parametrize("size", [1_000, 20_000])  # too little for the tokenizer, and for the weights alone
def test_an_export_that_cannot_be_written_is_named(runner, capsys, size):
    runner.train(*SFT)
    with files_up_to(size):
        assert export.main(["run/checkpoints/step-2", "out"]) == 1
    assert f"Error: Can't write {runner.path}/out: File too large" in capsys.readouterr().err
    assert not list(runner.path.glob("out*"))


def test_the_runs_model_that_cannot_be_written_is_named_and_comes_with_the_next_try(runner):
    model = runner.train(*SFT).path / "model"
    (model / "step.txt").unlink()
    with files_up_to(40_000):
        assert f"Can't write {model}: File too large" in runner.error(*SFT)
    assert (runner.train(*SFT).path / "model/step.txt").read_text() == "2"
