"""What a dry run says of images, and of the memory that they take."""

import re

import pytest
from transformers import AutoConfig

from support import vision
from support.runs import write_jsonl


def dry_run(runner, *overrides, status=0):
    assert runner.main(runner.arguments("dry_run=true", *overrides)) == status, runner.err
    return runner.out


def figures(text, name):
    found = re.search(rf"^  {name}  +([\d., ]+)$", text, re.MULTILINE)
    return [float(each.replace(",", "")) for each in found[1].split()] if found else [0]


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_the_counts_of_tokens_are_the_processors(runner, family):
    vision.write_pictures(runner.path)
    folder, data = vision.save(family, runner.path / "start"), write_jsonl(runner.path / "p.jsonl", vision.PROMPTS)
    (folder / "model.safetensors").unlink()
    text, processor = dry_run(runner, f"model.path={folder}", f"data.train={data}"), vision.processor(folder)
    rows = [
        vision.inputs(processor, row["prompt"], [vision.picture(int(name[0])) for name in row["images"]])["input_ids"]
        for row in vision.PROMPTS
    ]
    lengths, of_images = [ids.numel() for ids in rows], [int((ids == processor.image_token_id).sum()) for ids in rows]
    assert figures(text, "train")[2::4] == [min(lengths), max(lengths)]
    assert figures(text, "images in a row") == [0, 1, 2, 2, 2]
    assert figures(text, "their tokens in a row")[::4] == [0, max(of_images)]
    assert f"{runner.path / '2.png'}: 16 x 40 pixels" in text


@pytest.fixture
def large(runner, monkeypatch):
    """SFT on photos of 4 million pixels, for a Qwen3-VL of the 4B model's sizes that is only its configuration."""
    monkeypatch.setattr("rlhf.train.preflight.free_bytes", lambda _: 1e15)
    folder = vision.save("qwen3_vl", runner.path / "start")
    (folder / "model.safetensors").unlink()
    config, processor = AutoConfig.from_pretrained(folder), vision.processor(folder).image_processor
    text = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "max_position_embeddings": 2**16}
    tower = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "out_hidden_size": 2560, "patch_size": 16}
    config.text_config.update(text)
    config.vision_config.update(tower)
    config.save_pretrained(folder)
    type(processor)(patch_size=16, size={"shortest_edge": 2**16, "longest_edge": 2**24}).save_pretrained(folder)
    for seed in range(2):
        vision.picture(seed).resize((2048, 2048)).save(runner.path / f"{seed}.jpg")
    rows = [{"prompt": f"Row {n}", "images": f"{n % 2}.jpg", "completion": "Yes"} for n in range(4)]
    data = write_jsonl(runner.path / "photos.jsonl", rows)
    return ["algorithm=sft", f"model.path={folder}", f"data.train={data}", "data.max_tokens=8192"]


def test_a_trained_tower_needs_its_optimizer_and_its_activations(runner, large):
    given = [*large, "memory.hardware=b200", "model.gradient_checkpointing=false"]
    frozen, trained = (dry_run(runner, *given, f"model.freeze_vision={each}") for each in ("true", "false"))
    assert figures(frozen, "tokens of an image")[0] == (2048 // 32) ** 2
    assert figures(frozen, "patches of an image")[0] == (2048 // 16) ** 2
    of_text = int(re.search(r"([\d,]+) are trained", frozen)[1].replace(",", ""))
    everything = int(re.search(r"has ([\d,]+) parameters", trained)[1].replace(",", ""))
    more = max(figures(trained, "optimizer")) - max(figures(frozen, "optimizer"))
    assert more == pytest.approx(8 * (everything - of_text) / 1e9, abs=0.02)
    # Each of 24 layers keeps at least the input and the output of its MLP's activation function, in bf16.
    assert max(figures(trained, "tower's activations")) > 24 * 2 * 4096 * (2048 // 16) ** 2 * 2 / 1e9
    assert max(figures(frozen, "tower's activations")) < 1


def test_the_advice_to_make_images_smaller_works_as_it_is_written(runner, large):
    given = [*large, "model.lora.rank=8", "model.freeze_vision=false", "model.gradient_checkpointing=true"]
    given += ["train.micro_batch_tokens=1"]
    needed = max(figures(dry_run(runner, *given, "memory.hardware=h200"), "total"))
    given += ["memory.hardware=h200", f"memory.gigabytes={0.8 * needed}"]
    dry_run(runner, *given, status=1)
    advice = re.search(r"With smaller images: (.*)", runner.err)[1].split()
    assert figures(dry_run(runner, *given, *advice), "tokens of an image")[0] <= (1024 // 32) ** 2
