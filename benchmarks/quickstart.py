"""Times the quickstart until its held-out reward reaches 0.75, in rlhf and in TRL with the same settings.

The time runs from the start of the process, and leaves the evaluations out.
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


def evaluations(folder: Path) -> list[dict[str, float]]:
    text = (folder / "metrics.jsonl").read_text() if (folder / "metrics.jsonl").exists() else ""
    return [line for line in map(json.loads, text.split("\n")[:-1]) if "eval/reward" in line]


def seconds_to_goal(side: str, seed: int, trl_micro_batch: int) -> float:
    """Infinite if the run ends below it."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        folder = Path(scratch, "run")
        ours = ["-m", "rlhf.run", "recipe=quickstart", f"seed={seed}", f"train.eval_every={EVAL_EVERY}"]
        theirs = [Path(__file__).with_name("quickstart_trl.py"), folder, *map(str, (seed, EVAL_EVERY, trl_micro_batch))]
        command = [sys.executable, *([*ours, f"output_dir={folder}"] if side == "rlhf" else theirs)]
        started, environment = time.perf_counter(), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
            while process.poll() is None and not any(line["eval/reward"] >= GOAL for line in evaluations(folder)):
                time.sleep(0.2)
            elapsed, status = time.perf_counter() - started, process.poll()
            process.kill()
        if status:
            output.seek(0)
            sys.exit(f"{side} failed:\n{output.read()[-3000:]}")
        lines = evaluations(folder)
    seconds = elapsed - sum(line["time/eval"] for line in lines) if lines[-1]["eval/reward"] >= GOAL else math.inf
    rewards = " ".join(f"{line['eval/reward']:.2f}" for line in lines)
    print(f"seed {seed} {side:<4} {seconds:5.0f} s, {lines[-1]['step']:2} steps. Rewards: {rewards}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--trl-micro-batch", type=int, default=8, help="sequences a pass")
    options = parser.parse_args()
    found = [[seconds_to_goal(side, n, options.trl_micro_batch) for side in ("rlhf", "TRL")] for n in options.seeds]
    ours, theirs = map(statistics.median, zip(*found, strict=True))
    print(f"Medians: rlhf {ours:.0f} s and TRL {theirs:.0f} s, so rlhf is there {theirs / ours:.2f} times as soon.")


if __name__ == "__main__":
    main()
