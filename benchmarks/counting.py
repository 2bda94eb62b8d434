"""Measures `recipe=counting`: what it learns, what it learns from shuffled pictures, and a step's time against TRL."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import workloads  # noqa: F401  It turns the Hub's telemetry off.

from rlhf.data.generated import counting

WARM_UP_STEPS = 1


def write_split(folder: Path, split: str, is_shuffled: bool = False) -> Path:
    """Writes a split as JSON Lines beside its pictures, which may be dealt out to the wrong rows."""
    rows = counting()[split]
    names = [f"{split}-{number}.png" for number in range(len(rows))]
    for row, name in zip(rows, names, strict=True):
        (folder / name).write_bytes(row["images"][0]["bytes"])
    if is_shuffled:
        random.Random(0).shuffle(names)
    path = folder / f"{split}{'-shuffled' * is_shuffled}.jsonl"
    path.write_text("".join(json.dumps(row | {"images": name}) + "\n" for row, name in zip(rows, names, strict=True)))
    return path


def run(*command: object) -> None:
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-3000:]}")


def train(folder: Path, *overrides: str) -> list[dict[str, Any]]:
    """Runs the recipe, prints its time and its evaluations, and returns its metrics."""
    started = time.perf_counter()
    run("-m", "rlhf.run", "recipe=counting", f"output_dir={folder}", *overrides)
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    print(f"The run took {(time.perf_counter() - started) / 60:.1f} minutes.")
    for line in lines:
        if rewards := {
            name: round(each, 3)
            for name, each in line.items()
            if name.startswith("eval/") and name.endswith("/reward") and "reward/" not in name
        }:
            print(f"  step {line['step']}: {rewards}", flush=True)
    return lines


def plain_score(model_folder: Path, rows: Path) -> float:
    """Scores an exported model on held-out rows with transformers alone."""
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(model_folder)
    processor, right = AutoProcessor.from_pretrained(model_folder), []
    for row in map(json.loads, rows.read_text().splitlines()):
        parts = [
            {"type": "image", "image": Image.open(rows.parent / row["images"])},
            {"type": "text", "text": row["prompt"]},
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        output = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        right.append(processor.decode(output, skip_special_tokens=True).strip(" .") == str(row["label"]))
    return statistics.fmean(right)


def compare_speed(folder: Path, steps: int, trl_steps: int, micro_batches: list[int]) -> None:
    """Times steps of the first epoch, in which every picture is new and has to be encoded."""
    rows = write_split(folder, "train")
    lines = train(folder / "timed", f"data.train={rows}", "data.eval=null", f"train.steps={WARM_UP_STEPS + steps}")
    ours = statistics.fmean(line["time/step"] for line in lines[WARM_UP_STEPS:])
    print(f"rlhf: {ours:.1f} s a step", flush=True)
    for size in micro_batches:
        result = folder / "trl.json"
        run(Path(__file__).with_name("counting_trl.py"), rows, result, WARM_UP_STEPS + trl_steps, size)
        seconds = [step["seconds"] for step in json.loads(result.read_text())["steps"]]
        theirs, each = statistics.fmean(seconds[WARM_UP_STEPS:]), " ".join(f"{step:.1f}" for step in seconds)
        print(
            f"TRL, micro-batch {size}: {theirs:.1f} s ({each}), so rlhf is {theirs / ours:.1f} times as fast.",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := ["learning", "control", "speed"]), default=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=4, help="rlhf's timed steps, after one to warm up")
    parser.add_argument("--trl-steps", type=int, default=1, help="likewise")
    parser.add_argument("--trl-micro-batch", nargs="+", type=int, default=[8], help="sequences a pass")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, seed = Path(scratch), f"seed={options.seed}"
        held_out = write_split(folder, "test")
        if "learning" in options.parts:
            train(folder / "learning", seed)
            print(
                f"The export, in plain transformers: {plain_score(folder / 'learning/model', held_out):.3f}", flush=True
            )
        if "control" in options.parts:
            sets = f"{{matching:{held_out},shuffled:{write_split(folder, 'test', True)}}}"
            train(folder / "control", seed, f"data.train={write_split(folder, 'train', True)}", f"data.eval={sets}")
        if "speed" in options.parts:
            compare_speed(folder, options.steps, options.trl_steps, options.trl_micro_batch)


if __name__ == "__main__":
    main()
