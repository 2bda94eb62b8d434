"""Compares a dry run's estimate with the peak resident memory of the run itself, which has a process of its own."""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads

ONLINE = ["reward=function", "reward.function.path=workloads:random_reward", "generator.max_new_tokens=32"]
RUNS = {
    "sft": ["train.batch_size=6"],
    "dpo": ["train.batch_size=3"],
    "grpo": [*ONLINE, "train.batch_size=3"],
    "ppo": [*ONLINE, "train.batch_size=4", "algorithm.update_epochs=1"],
}


def rows(problems: list[dict[str, str]], algorithm: str) -> list[dict[str, str]]:
    if algorithm != "dpo":
        return problems[:200]
    pairs = itertools.pairwise(problems[:201])
    return [{"prompt": own["question"], "chosen": own["answer"], "rejected": other["answer"]} for own, other in pairs]


def run(arguments: list[str]) -> tuple[str, int]:
    """Its output, and its peak in bytes."""
    with tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parent)}
        process = subprocess.Popen(
            [sys.executable, "-m", "rlhf.run", *arguments], env=environment, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        if status:
            sys.exit(output.read()[-3000:])
        return output.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help=workloads.DATA_HELP)
    parser.add_argument("--algorithms", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[0, 16], help="of LoRA")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for every run")
    options = parser.parse_intermixed_args()
    problems = workloads.problems(options.data)
    for algorithm in options.algorithms:
        for rank in options.ranks:
            with tempfile.TemporaryDirectory() as scratch:
                data = Path(scratch, "rows.jsonl")
                data.write_text("".join(json.dumps(row) + "\n" for row in rows(problems, algorithm)))
                given = [f"algorithm={algorithm}", f"model.lora.rank={rank}", f"data.train={data}", "train.steps=2"]
                given += [f"output_dir={scratch}/run", *RUNS[algorithm], *options.settings]
                page, peak = run([*given, "dry_run=true"])[0], run(given)[1] / 1e9
            estimate = max(map(float, re.findall(r"^  total (.*)", page, re.MULTILINE)[0].split()))
            found = f"{estimate:.2f} GB estimated, {peak:.2f} measured ({estimate / peak - 1:+.0%})"
            print(f"{algorithm:<4} LoRA rank {rank:2}: {found}", flush=True)


if __name__ == "__main__":
    main()
