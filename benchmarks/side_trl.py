"""TRL's side of the GRPO benchmark: python side_trl.py PROMPTS.jsonl RESULT.json STEPS WORKLOAD MICRO_BATCH"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import workloads
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[workloads.Step] = []
        self.started = self.generated = 0.0
        self.response_tokens = 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def reward(self, completion_ids: list[list[int]], **columns: Any) -> list[float]:
        # Rewards are asked for as soon as generation ends.
        self.generated = time.perf_counter()
        self.response_tokens = sum(map(len, completion_ids))
        return workloads.random_reward(**columns)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = time.perf_counter() - self.started
        self.steps.append(workloads.Step(seconds, self.generated - self.started, self.response_tokens))


def settings(folder: Path, steps: int, micro_batch: int, prompts: int = workloads.PROMPTS, **others: Any) -> GRPOConfig:
    return GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=prompts * workloads.GROUP_SIZE // micro_batch,
        num_generations=workloads.GROUP_SIZE,
        beta=0.0,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"bf16": False} | others,
    )


def main(prompts: Path, result: Path, steps: int, workload: workloads.Workload, micro_batch: int) -> None:
    stopwatch = Stopwatch()
    own = {"max_completion_length": workload.max_new_tokens, "bf16": workload.precision == "bf16"}
    args = settings(
        result.with_suffix(""), steps, micro_batch, workload.prompts, learning_rate=workloads.LEARNING_RATE, **own
    )
    rows = Dataset.from_list([json.loads(line) for line in prompts.read_text().splitlines()])
    GRPOTrainer(
        model=workloads.MODEL, reward_funcs=stopwatch.reward, args=args, train_dataset=rows, callbacks=[stopwatch]
    ).train()
    workloads.write_result(result, stopwatch.steps)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), workloads.WORKLOADS[sys.argv[4]], int(sys.argv[5]))
