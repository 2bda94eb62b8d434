"""Times the quickstart to its first step and to a held-out reward of 0.75, in rlhf and in TRL.

The settings are the same. Times run from the start of the process, and leave the evaluations out.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads  # noqa: F401  It turns the Hub's telemetry off.

GOAL = 0.75
EVAL_EVERY = 2


def lines_with(name: str, folder: Path) -> list[dict[str, float]]:
    text = (folder / "metrics.jsonl").read_text() if (folder / "metrics.jsonl").exists() else ""
    return [line for line in map(json.loads, text.split("\n")[:-1]) if name in line]


def evaluations(folder: Path) -> list[dict[str, float]]:
    return lines_with("eval/reward", folder)


def measure(side: str, seed: int, trl_micro_batch: int) -> tuple[float, float, float]:
    """Returns the seconds until the first step begins, until it ends, and until the goal, which may be infinite."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        folder = Path(scratch, "run")
        ours = ["-m", "rlhf.run", "recipe=quickstart", f"seed={seed}", f"train.eval_every={EVAL_EVERY}"]
        theirs = [Path(__file__).with_name("quickstart_trl.py"), folder, *map(str, (seed, EVAL_EVERY, trl_micro_batch))]
        command = [sys.executable, *([*ours, f"output_dir={folder}"] if side == "rlhf" else theirs)]
        started, environment = time.perf_counter(), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
            while process.poll() is None and not lines_with("time/step", folder):
                time.sleep(0.05)
            first_step = time.perf_counter() - started
            while process.poll() is None and not any(line["eval/reward"] >= GOAL for line in evaluations(folder)):
                time.sleep(0.2)
            elapsed, status = time.perf_counter() - started, process.poll()
            process.kill()
        if status:
            output.seek(0)
            sys.exit(f"{side} failed:\n{output.read()[-3000:]}")
        lines = evaluations(folder)
        ended = first_step - lines[0]["time/eval"]
        began = ended - lines_with("time/step", folder)[0]["time/step"]
    seconds = elapsed - sum(line["time/eval"] for line in lines) if lines[-1]["eval/reward"] >= GOAL else math.inf
    rewards = " ".join(f"{line['eval/reward']:.2f}" for line in lines)
    print(
        f"seed {seed} {side:<4} first step from {began:.1f} to {ended:.1f} s, goal at {seconds:.0f} s and step "
        f"{lines[-1]['step']}. Rewards: {rewards}",
        flush=True,
    )
    return began, ended, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--trl-micro-batch", type=int, default=16, help="sequences a pass")
    options = parser.parse_args()
    found = [[measure(side, seed, options.trl_micro_batch) for side in ("rlhf", "TRL")] for seed in options.seeds]
    ours, theirs = (map(statistics.median, zip(*side, strict=True)) for side in zip(*found, strict=True))
    for name, own, other in zip(("first step begins", "first step ends", "goal"), ours, theirs, strict=True):
        print(f"Median seconds until the {name}: rlhf {own:.1f}, TRL {other:.1f}")


if __name__ == "__main__":
    main()
