"""Our side of the GRPO benchmark: python side_rlhf.py PROMPTS.jsonl RESULT.json STEPS [key=value ...]"""

import json
import sys
from pathlib import Path

import workloads

from rlhf import run


def main(prompts: Path, result: Path, steps: int, overrides: list[str]) -> None:
    folder = result.with_suffix("")
    settings = {
        "model.path": workloads.MODEL,
        "data.train": prompts,
        "reward": "function",
        "reward.function.path": "workloads:random_reward",
        "algorithm.group_size": workloads.GROUP_SIZE,
        "generator.max_new_tokens": workloads.MAX_NEW_TOKENS,
        "train.batch_size": workloads.PROMPTS,
        "train.steps": steps,
        "optimizer.lr": workloads.LEARNING_RATE,
        "output_dir": folder,
    }
    settings |= dict(override.split("=", 1) for override in overrides)
    if status := run.main([f"{key}={value}" for key, value in settings.items()]):
        sys.exit(status)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    workloads.write_result(
        result, [workloads.Step(line["time/step"], line["time/generate"], line["response_tokens"]) for line in lines]
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
