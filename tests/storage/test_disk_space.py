"""The estimate of disk space against the bytes that real runs write, and against a file system that really fills."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf import durable
from rlhf.storage.disk_space import DiskPlan
from rlhf.train import preflight
from support import tiny

# Large enough for the weights to outweigh the tokenizer and the files' headers.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return f"model.path={tiny.save('llama', tmp_path_factory.mktemp('wide'), **SIZES)}"


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def watched(runner, monkeypatch):
    """Trains, and returns the plan of the run and the most by which its folder grew."""
    plans, sizes, publish = [], [], durable.publish

    def measuring(draft, path):
        sizes.append(bytes_in(runner.path / "run"))
        publish(draft, path)

    monkeypatch.setattr(durable, "publish", measuring)
    monkeypatch.setattr("rlhf.train.assembly.expect_disk_space", lambda disks, _: plans.append(disks[0].plan))

    def watched(*overrides):
        sizes[:] = [bytes_in(runner.path / "run")]
        runner.train(*overrides)
        return plans[-1], max(sizes) - sizes[0]

    return watched


@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm=sft", "train.steps=4", "checkpoint.every=1"],
        ["algorithm=reward_model", "model.save_dtype=bf16"],
        ["algorithm=sft", "optimizer.kind=muon"],
        ["algorithm=sft", "optimizer.kind=adamw_8bit"],
        ["algorithm=ppo", "algorithm.ema_decay=0.9", "train.steps=1"],
        ["algorithm=ppo", "algorithm.ema_decay=0.9", "train.steps=1", "model.lora.rank=128"],
    ],
)
def test_the_estimate_is_just_below_what_a_run_writes(runner, watched, model, overrides):
    if "model.lora.rank=128" in overrides:
        pytest.importorskip("peft")
    plan, peak = watched(model, *overrides)
    run = runner.path / "run"
    written = bytes_in(max(run.glob("checkpoints/step-*"))), bytes_in(run / "model") + bytes_in(run / "adapter"), peak
    for estimated, actual in zip((plan.checkpoint, plan.export, plan.least), written, strict=True):
        assert 0.96 * actual < estimated <= actual


def test_a_resumed_run_needs_only_what_its_folder_lacks(watched, model):
    given = [model, "algorithm=sft", "checkpoint.every=1"]
    watched(*given, "train.steps=2")
    plan, growth = watched(*given, "train.steps=5")
    assert 0.96 * growth < plan.least == plan.checkpoint <= growth
    assert watched(*given, "train.steps=5")[0].most == 0


@given(
    st.data(),
    st.integers(0, 4),
    st.integers(0, 12),
    st.none() | st.integers(1, 5),
    st.none() | st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_every_course_of_a_run_lies_between_the_bounds(data, done, left, every, keep, by_time, keeps_best):
    held = list(range(1, done + 1))
    plan = DiskPlan(10, 13, (10,) * done, done, done + left, every, by_time, keep, keeps_best)
    best, peak = data.draw(st.sampled_from([None, *held])) if keeps_best else None, 10 * done
    for step in range(done, done + left + 1):
        if step > done:
            best = step if keeps_best and data.draw(st.booleans()) else best
            is_due = step == done + left or best == step or (every and step % every == 0)
            if not (is_due or (by_time and data.draw(st.booleans()))):
                continue
            held.append(step)
            peak = max(peak, 10 * len(held))
        elif left:
            continue
        held = [each for each in held if each in held[-(keep or len(held)) :] or each == best]
    growth = max(peak, 10 * len(held) + 13) - 10 * done
    assert plan.least <= growth <= plan.most


def test_only_what_is_sure_to_fail_is_refused(runner, model, monkeypatch):
    def status(*overrides):
        return runner.main(runner.arguments(model, "algorithm=sft", "train.steps=6", "dry_run=true", *overrides))

    monkeypatch.setattr(preflight, "free_bytes", lambda _: 50e6)  # for two checkpoints and a half
    assert status("checkpoint.keep=null") == 0
    assert "Warning: This run may fill its disk" in runner.err
    assert re.search(r"one checkpoint +0\.02\n", runner.out)
    assert status("checkpoint.keep=null", "checkpoint.every=2") == 1
    assert "This would fit: checkpoint.keep=1\n" in runner.err
    for unbound in ("memory.check=false", "memory.hardware=h100", "memory.gigabytes=80"):
        assert status("checkpoint.every=2", unbound) == 0
        assert "it needs at least" in runner.err
    assert status("checkpoint.every=2", "checkpoint.keep=1") == 0
    assert "disk" not in runner.err


def test_a_file_system_that_tells_no_size_is_not_judged(runner, monkeypatch):
    empty = shutil.disk_usage(runner.path)._replace(total=0, used=0, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: empty)
    assert runner.main(runner.arguments("dry_run=true")) == 0, runner.err


ON_A_SMALL_DISK = """
import contextlib, io, json, shutil, sys
from rlhf.run import main

*runs, afresh = json.loads(sys.argv[1])
for arguments in (*runs, afresh):
    if arguments is afresh:
        shutil.rmtree("small/run")
    with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.redirect_stdout(err):
        status = main(arguments)
    print(json.dumps([status, err.getvalue()]))
"""


@pytest.mark.ranks
def test_on_a_small_disk_what_is_refused_would_fail_and_what_is_advised_finishes(runner, model):
    (runner.path / "small").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=50000k tmpfs small && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs to mount a tmpfs in a namespace of its own")
    (runner.path / "linked").mkdir()
    (runner.path / "linked/checkpoints").symlink_to(runner.path / "small")
    given = [model, "algorithm=sft", "train.steps=3", "checkpoint.every=1"]
    runs = [runner.arguments(*given, name="linked")]
    for more in ([], ["memory.check=false"], [], ["checkpoint.keep=1"]):
        runs.append(runner.arguments(*given, *more, name="small/run"))
    done = subprocess.run([*mounted, sys.executable, "-c", ON_A_SMALL_DISK, json.dumps(runs)], capture_output=True)
    assert done.returncode == 0, done.stderr
    statuses, logs = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    linked, refused, overruled, resumed, advised = logs
    assert statuses == (1, 1, 1, 1, 0), logs
    assert re.search("can't be saved: .* in .*linked/checkpoints,", linked)
    assert "This would fit: checkpoint.keep=1\n" in refused
    assert "Can't write" in overruled
    assert "This run can't be saved" in resumed
    assert "Warning" not in advised
