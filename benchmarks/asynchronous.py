"""How much of a slow rollout running ahead hides: python benchmarks/asynchronous.py [--reward-seconds S]

The quickstart, with a reward that sleeps and is random, so that no response is skipped. Trainer and engine have one
thread each. The first step and the last, which overlap with nothing, aren't counted.
"""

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


def slow_reward(completions, seconds):
    time.sleep(seconds)
    return [random.random() for _ in completions]


def mean_times(staleness, options):
    with tempfile.TemporaryDirectory() as folder:
        settings = ["recipe=quickstart", "data.eval=null", "logger=[]", f"train.steps={options.steps + 2}"]
        settings += ["reward=function", f"reward.function.path={__file__}:slow_reward", f"output_dir={folder}"]
        settings += [f"reward.function.kwargs.seconds={options.reward_seconds}", f"algorithm.max_staleness={staleness}"]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-m", "rlhf.run", *settings], env=one_thread, check=True)
        lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))[1:-1]
    return {name: statistics.fmean(line[name] for line in lines) for name in lines[0] if name.startswith("time/")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reward-seconds", type=float, default=10)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    in_step, ahead = (mean_times(staleness, options) for staleness in (0, 1))
    rollout, update = in_step["time/generate"] + in_step["time/reward"], in_step["time/update"]
    hidden = in_step["time/step"] - ahead["time/step"]
    print(f"Synchronous: {in_step['time/step']:.1f} s a step; rollout {rollout:.1f}, update {update:.1f}")
    print(f"Ahead: {ahead['time/step']:.1f} s a step, with {ahead['time/sync']:.1f} to send the weights")
    print(f"Hidden: {hidden / min(rollout, update):.0%} of the shorter")


if __name__ == "__main__":
    main()
