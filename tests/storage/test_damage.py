import errno
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlhf import export
from rlhf.storage.manifests import find_damage
from support import tiny
from support.damage import contents, drop_checksums, files_in, flip_a_weight, flipped
from support.layouts import layouts

SFT = ["algorithm=sft", "checkpoint.every=1", "model.gradient_checkpointing=false"]


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_damaged_checkpoint_is_set_aside_and_the_run_is_as_if_unbroken(runner):
    unbroken = runner.train(*SFT, "train.steps=14", name="unbroken")
    folder = runner.train(*SFT, "train.steps=12").path / "checkpoints"
    flip_a_weight(folder / "step-12")
    damaged = list(contents(folder / "step-12").values())
    run = runner.train(*SFT, "train.steps=14")
    assert f"Warning: Can't resume from {folder}/step-12: state/__0_0.distcp doesn't match" in runner.err
    assert "Resuming after step 11" in runner.err
    run.assert_same_run(unbroken)
    assert run.checkpoints() == ["damaged-step-12", "step-13", "step-14"]
    assert list(contents(folder / "damaged-step-12").values()) == damaged


def assert_damage_to_each_file_is_found(checkpoint):
    draw = random.Random(0)
    for path in [path for path in files_in(checkpoint) if path.name != "manifest.json"]:
        sound = path.read_bytes()
        for place in draw.sample(range(len(sound)), 3):
            path.write_bytes(flipped(sound, place, bits=1 << draw.randrange(8)))
            assert find_damage(checkpoint) == f"{path.relative_to(checkpoint)} doesn't match its checksum"
        path.write_bytes(sound)
    assert find_damage(checkpoint) is None


def test_damage_to_the_files_that_only_some_checkpoints_have_is_found(runner):
    pytest.importorskip("peft")
    tiny.tokenizer({"default": tiny.TEMPLATE, "tools": "tools"}).save_pretrained(tiny.save("llama", runner.path / "m"))
    run = runner.train(*SFT, "train.steps=1", "model.path=m", "model.lora.rank=2", "model.save_dtype=bf16")
    checkpoint = run.path / "checkpoints/step-1"
    assert {"lora.json", "save_dtype.txt", "tools.jinja"} <= {path.name for path in files_in(checkpoint)}
    assert_damage_to_each_file_is_found(checkpoint)


def test_damage_at_random_places_is_noticed_or_changes_nothing(runner, capsys):
    run, draw = runner.train(*SFT, "train.steps=1"), random.Random(0)
    checkpoint, noticed = run.path / "checkpoints/step-1", 0
    assert {path.parent.name for path in files_in(checkpoint)} == {"step-1", "state", "description"}
    for path in files_in(checkpoint):
        sound = path.read_bytes()
        places = range(len(sound)) if path.name == "manifest.json" else draw.sample(range(len(sound)), 20)
        variants = [flipped(sound, place, bits=1 << draw.randrange(8)) for place in places]
        variants += [flipped(sound, draw.randrange(len(sound)), 64), sound + b"\n"]
        variants += [sound[:size] for size in (0, draw.randrange(len(sound)), len(sound) - 1)]
        for variant in variants:
            path.write_bytes(variant)
            if export.main([str(checkpoint), "out"]) == 1:
                assert f"Can't export {checkpoint}: {path.relative_to(checkpoint)} " in capsys.readouterr().err
                noticed += 1
            else:
                assert path.name == "manifest.json"
                assert json.loads(variant) == json.loads(sound)
                shutil.rmtree("out")
        path.write_bytes(sound)
    assert noticed > 1000
    assert not Path("out").exists()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_any_file_that_is_cut_short_or_missing_is_named(runner, capsys, has_checksums):
    checkpoint = runner.train(*SFT, "train.steps=1").path / "checkpoints/step-1"
    if not has_checksums:
        drop_checksums(checkpoint / "manifest.json")
    # Without a checksum, half of a template can't be told from a whole one, nor a lost file from one never written.
    for path in [path for path in files_in(checkpoint) if has_checksums or path.suffix != ".jinja"]:
        sound, is_needed = path.read_bytes(), has_checksums or path.parent.name != "description"
        for harm in [cut_short, *[Path.unlink] * is_needed]:
            harm(path)
            assert export.main([str(checkpoint), "out"]) == 1
            assert str(path.relative_to(checkpoint)) in capsys.readouterr().err
        path.write_bytes(sound)


def test_the_run_falls_back_from_a_checkpoint_that_is_cut_short_or_incomplete(runner):
    run = runner.train(*SFT, "train.steps=5", "checkpoint.keep=null")
    expected, folder = run.weights(), run.path / "checkpoints"
    cut_short(folder / "step-5/manifest.json")
    (folder / "step-4/manifest.json").unlink()
    cut_short(folder / "step-3/description/tokenizer.json")
    drop_checksums(folder / "step-2/manifest.json")
    cut_short(folder / "step-2/state/__0_0.distcp")
    (folder / "damaged-step-5").mkdir()
    runner.train(*SFT, "train.steps=5")
    assert runner.err.count("Warning: Can't resume from") == 4
    assert "Resuming after step 1" in runner.err
    torch.testing.assert_close(run.weights(), expected, rtol=0, atol=0)
    assert run.checkpoints() == [*(f"damaged-step-{name}" for name in (2, 3, 4, 5, 5.2)), "step-4", "step-5"]


@layouts("fsdp", "zero2")
def test_damage_to_the_second_ranks_file_is_found(runner, layout):
    run = runner.launch(*SFT, *layout)
    expected = run.weights()
    assert_damage_to_each_file_is_found(run.path / "checkpoints/step-2")
    flip_a_weight(run.path / "checkpoints/step-2", "state/__1_0.distcp")
    runner.launch(*SFT, *layout)
    assert runner.err.count("state/__1_0.distcp doesn't match") == 1
    assert run.checkpoints() == ["damaged-step-2", "step-1", "step-2"]
    torch.testing.assert_close(run.weights(), expected, rtol=0, atol=0)
    assert export.main(["run/checkpoints/step-2", "out"]) == 0


@pytest.mark.ray
def test_damage_to_the_state_of_a_critic_apart_is_found(runner):
    from ray.cluster_utils import Cluster

    ppo, cluster = ["algorithm=ppo", "checkpoint.every=1"], Cluster()
    try:
        cluster.add_node(num_cpus=3, include_dashboard=False)
        run = runner.launch(*ppo, "cluster=ray", f"cluster.address={cluster.address}", "cluster.apart.critic=1")
    finally:
        cluster.shutdown()
    assert_damage_to_each_file_is_found(run.path / "checkpoints/step-2")
    flip_a_weight(run.path / "checkpoints/step-2", "state-critic/__0_0.distcp")
    runner.train(*ppo)
    assert "state-critic/__0_0.distcp doesn't match" in runner.err
    assert "Resuming after step 1" in runner.err


def test_with_no_sound_checkpoint_every_try_stops_and_changes_nothing(runner):
    run = runner.train(*SFT)
    shutil.rmtree(run.path / "model")
    for checkpoint in run.path.glob("checkpoints/*"):
        flip_a_weight(checkpoint)
    before = contents(run.path)
    for _ in range(2):
        assert "is damaged, so the run can't resume" in runner.error(*SFT)
        assert contents(run.path) == before
    (run.path / "checkpoints/step-2").rename(run.path / "checkpoints/damaged-step-2")
    shutil.rmtree(run.path / "checkpoints/step-1")
    assert "is damaged, so the run can't resume" in runner.error(*SFT)


def test_a_dry_run_or_a_refused_run_moves_nothing(runner):
    run = runner.train(*SFT)
    flip_a_weight(run.path / "checkpoints/step-2")
    before = contents(run.path)
    runner.train(*SFT, "dry_run=true")
    assert "doesn't match its checksum" in runner.err
    assert "would resume after step 1" in runner.err
    assert "seed: 0 -> 1" in runner.error(*SFT, "seed=1")
    assert contents(run.path) == before


@pytest.mark.parametrize(
    ("method", "name"),
    [("open", "__0_0.distcp"), ("open", "manifest.json"), ("stat", ".metadata"), ("iterdir", "checkpoints")],
)
def test_a_passing_failure_to_read_is_no_damage(runner, monkeypatch, method, name):
    run, original = runner.train(*SFT), getattr(Path, method)
    before = contents(run.path)

    def failing(path, *arguments, **options):
        if path.name == name:
            raise OSError(errno.EIO, "Input/output error")
        return original(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method, failing)
        assert "Input/output error.\nThat needn't mean that it is damaged" in runner.error(*SFT)
    assert contents(run.path) == before
    runner.train(*SFT)
    assert "Resuming after step 2" in runner.err


def test_the_best_link_and_the_model_follow_the_step_that_is_trained_again(runner):
    settings = [*SFT, f"data.eval={runner.rows('sft')}", "train.eval_every=1", "checkpoint.keep_best=eval/loss"]
    run = runner.train(*settings)
    best, first = run.path / "checkpoints/best", run.weights()
    assert best.resolve().name == "step-2"
    flip_a_weight(best)
    runner.train(*settings, "optimizer.lr=5", "checkpoint.allow_changes=true")
    assert best.resolve().name == "step-1"
    name = "model.norm.weight"
    assert run.weights()[name].equal(run.state()[f"weight/network.{name}"])
    assert not run.weights()[name].equal(first[name])


def test_a_checkpoint_that_was_edited_on_purpose_can_be_exported(runner, capsys):
    run = runner.train(*SFT)
    (run.path / "checkpoints/step-2/description/chat_template.jinja").write_text("{{ messages }}")
    assert export.main(["run/checkpoints/step-2", "out"]) == 1
    assert "add --ignore-checksums" in capsys.readouterr().err
    assert export.main(["run/checkpoints/step-2", "out", "--ignore-checksums"]) == 0
    assert Path("out/chat_template.jinja").read_text() == "{{ messages }}"
    torch.testing.assert_close(load_file("out/model.safetensors"), run.weights(), rtol=0, atol=0)


def test_damaged_outputs_or_progress_are_refused_and_old_ones_go_on(runner):
    settings = ["algorithm=generate", "train.batch_size=2"]
    whole = runner.train(*settings, name="whole").path / "outputs.jsonl"
    folder = runner.train(*settings, "train.steps=2").path
    for name, before, after in [("outputs.jsonl", b"Count", b"Mount"), ("progress.json", b'"rows": 4', b'"rows": 6')]:
        sound = (path := folder / name).read_bytes()
        path.write_bytes(sound.replace(before, after, 1))
        assert f"{path} {'is' if name == 'progress.json' else 'was'} damaged" in runner.error(*settings)
        path.write_bytes(sound)
    drop_checksums(folder / "progress.json")
    runner.train(*settings, "train.steps=3")
    runner.train(*settings)
    assert (folder / "outputs.jsonl").read_text() == whole.read_text()
