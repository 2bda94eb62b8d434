"""Times SFT, DPO and reward-model steps in rlhf and in TRL on the same tokens, and compares losses and gradients."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import offline_rows
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from workloads import MODEL

# Rows a step, and the settings of TRL to try. "2" is two padded rows a pass, "4:unpadded" is four with padding_free,
# and "1024:packed" is packing to so many tokens a pass. TRL has the last two modes only for SFT.
WORKLOADS = {
    "sft:gsm8k": (16, ["1", "4:unpadded", "1024:packed"]),
    "dpo:sharegpt": (5, ["1"]),
    "reward_model:sharegpt": (5, ["1"]),
    "dpo:pandalm": (16, ["1"]),
    "reward_model:pandalm": (16, ["1"]),
}


@dataclass(frozen=True)
class Result:
    """`moment` is Adam's first, which is a weighted sum of all the steps' gradients."""

    seconds: list[float]
    losses: list[float]
    norms: list[float]  # of the gradients, before clipping
    peak_bytes: int
    moment: dict[str, torch.Tensor]

    @property
    def step(self) -> float:
        return statistics.fmean(self.seconds)

    def __str__(self) -> str:
        each = " ".join(f"{seconds:.1f}" for seconds in self.seconds)
        return f"step {self.step:5.1f} s ({each})   peak {self.peak_bytes / 1e9:.2f} GB"


def run_side(side: str, algorithm: str, model: str, rows: Path, steps: int, *extra: str) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, Path(__file__).with_name("offline_sides.py"), side, algorithm, model, rows, scratch]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "RLHF_CACHE_DIR": scratch}
        done = subprocess.run([*command, str(steps), *extra], capture_output=True, text=True, env=environment)
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stderr[-3000:]}")
        return Result(**torch.load(Path(scratch, "result.pt")))


def agreement(ours: Result, theirs: Result) -> str:
    loss = max(abs(mine - other) for mine, other in zip(ours.losses, theirs.losses, strict=True))
    norm = max(abs(mine / other - 1) for mine, other in zip(ours.norms, theirs.norms, strict=True))
    error = sum((ours.moment[name] - other).double().square().sum() for name, other in theirs.moment.items())
    size = sum(other.double().square().sum() for other in theirs.moment.values())
    return f"losses differ by {loss:.1e}, norms by {norm:.1e}, clipped gradients by {(error / size).sqrt():.1e}"


def with_random_head(folder: Path) -> str:
    """Both sides start a reward model from this, since they would make different heads."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    options = {"num_labels": 1, "dtype": torch.float32, "pad_token_id": tokenizer.pad_token_id}
    AutoModelForSequenceClassification.from_pretrained(MODEL, **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds {', '.join(offline_rows.FILES.values())}")
    parser.add_argument("--steps", type=int, default=2, help="all are timed, the first one too")
    parser.add_argument("--rows", type=int, help="of a step, in place of each workload's own number")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--trl", nargs="*", help="settings to try, such as 1 2 4:unpadded; the fastest is compared")
    parser.add_argument("--rlhf", nargs="+", default=[], metavar="key=value", help="settings of our side")
    options = parser.parse_args()
    for workload in options.workloads:
        (algorithm, data), (count, settings) = workload.split(":"), WORKLOADS[workload]
        with tempfile.TemporaryDirectory() as scratch:
            rows, tokens = offline_rows.one_step(options.folder, data, options.rows or count)
            (path := Path(scratch, "rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
            model = with_random_head(Path(scratch, "model")) if algorithm == "reward_model" else MODEL
            print(f"{algorithm} on {len(rows)} rows of {data}, {tokens} tokens with each prompt once", flush=True)
            ours, theirs = run_side("rlhf", algorithm, model, path, options.steps, *options.rlhf), []
            print(f"  rlhf      {ours}", flush=True)
            for setting in settings if options.trl is None else options.trl:
                theirs.append(run_side("trl", algorithm, model, path, options.steps, setting))
                print(f"  TRL {setting:<11} {theirs[-1]}   {agreement(ours, theirs[-1])}", flush=True)
        if best := min(theirs, key=lambda result: result.step, default=None):
            speed, memory = best.step / ours.step, ours.peak_bytes / best.peak_bytes
            print(f"  rlhf is {speed:.2f} times as fast as TRL's fastest, in {memory:.2f} of its memory.", flush=True)


if __name__ == "__main__":
    main()
