"""How time and peak memory grow with ten times the batch or the steps, and how soon the command answers."""

import argparse
import statistics
import subprocess
import sys
import time

import workloads
from grpo import WARM_UP_STEPS, Result, run_side

FACTOR = 10


def answer_seconds(argument: str, answer: str) -> list[float]:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "rlhf.run", argument], capture_output=True, text=True)
        seconds.append(time.perf_counter() - started)
        assert answer in done.stdout + done.stderr, done.stderr
    return seconds


def total_seconds(result: Result) -> float:
    return sum(step.seconds for step in result.steps[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=workloads.DATA_HELP)
    parser.add_argument("--workload", choices=["short", "long"], default="short")
    parser.add_argument("--steps", type=int, default=1, help="timed in the run that the others are compared with")
    options = parser.parse_args()
    for argument, answer in [("--help", "optimizer"), ("optimzer.lr=1", "Did you mean optimizer.lr?")]:
        seconds = answer_seconds(argument, answer)
        print(f"{argument:<14} {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    problems, results = workloads.problems(options.data), []
    for batch, steps in [(1, 1), (FACTOR, 1), (1, FACTOR)]:
        prompts, timed = batch * workloads.PROMPTS, steps * options.steps
        chats = workloads.chats(problems, options.workload, prompts * (WARM_UP_STEPS + timed))  # new ones every step
        results.append(result := run_side("side_rlhf.py", chats, WARM_UP_STEPS + timed, f"train.batch_size={prompts}"))
        print(
            f"{prompts:3} prompts, {timed:3} steps: {total_seconds(result):6.1f} s "
            f"({total_seconds(result) / total_seconds(results[0]):.1f} times), peak {result.peak_bytes / 1e9:.2f} GB "
            f"({result.peak_bytes / results[0].peak_bytes:.2f} times), {result.mean('response_tokens'):.0f} tokens "
            f"a step. With the warm-up: {' '.join(f'{step.seconds:.1f}' for step in result.steps)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
