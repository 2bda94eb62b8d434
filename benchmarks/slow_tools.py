"""Times rollouts of 32 episodes of four turns, with and without one slow tool call in each episode."""

import argparse
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import instant
import workloads

from rlhf import run
from rlhf.agent import Environment, Step

TURNS = 4
TURN_TOKENS = 16
SLOW_SECONDS = 3
_EPISODES = itertools.count()


class OneSlowCall(Environment):
    def __init__(self, seconds: float) -> None:
        self.waits = [seconds] + [0] * (TURNS - 1)
        random.Random(next(_EPISODES)).shuffle(self.waits)

    def step(self, action: str) -> Step:
        time.sleep(self.waits.pop())
        return Step("Go on.", done=not self.waits)


def rollout_seconds(folder: Path, model: str, seconds: float, repeats: int) -> float:
    """Returns the median time of a step that only samples, after one to warm up."""
    rows, output = folder / "rows.jsonl", tempfile.mkdtemp(dir=folder)
    prompts = workloads.PROMPTS * (1 + repeats)
    rows.write_text("".join(json.dumps({"prompt": f"Tell me about the number {n}."}) + "\n" for n in range(prompts)))
    settings = ["algorithm=generate", f"model.path={model}", f"data.train={rows}", f"output_dir={output}", "logger=[]"]
    settings += [
        "environment=custom",
        "environment.path=slow_tools:OneSlowCall",
        f"environment.kwargs.seconds={seconds}",
    ]
    settings += [f"environment.max_turn_tokens={TURN_TOKENS}", "generator.eos_token_ids=[]"]
    settings += [f"train.batch_size={workloads.PROMPTS}", f"algorithm.group_size={workloads.GROUP_SIZE}"]
    if status := run.main(settings):
        sys.exit(status)
    lines = list(map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines()))
    return statistics.median(line["time/step"] for line in lines[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        instant.write_inputs(folder := Path(scratch), workloads.GROUP_SIZE)
        for name, model in {"a tiny model": os.fspath(folder / "model"), "SmolLM2": workloads.MODEL}.items():
            alone, slowed = (rollout_seconds(folder, model, seconds, repeats) for seconds in (0, SLOW_SECONDS))
            ratio = slowed / (alone + SLOW_SECONDS)
            print(f"{name}: {alone:.2f} s, and {slowed:.2f} s with slow calls: {ratio:.2f} times their sum", flush=True)


if __name__ == "__main__":
    main()
