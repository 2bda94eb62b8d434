"""The quickstart in TRL: python quickstart_trl.py FOLDER SEED EVAL_EVERY MICRO_BATCH

It has the recipe's settings, data and reward, and writes its steps and evaluations as a run of rlhf does.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import side_trl
import torch
import workloads
import yaml
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOTrainer

from rlhf.data.generated import addition
from rlhf.rewards.math import MathReward, MathSettings
from rlhf.types import Completion, Prompt, Response, StepInfo

RECIPE = yaml.safe_load((Path(__file__).parents[1] / "recipes/quickstart.yaml").read_text())
TOKENIZER = AutoTokenizer.from_pretrained(workloads.MODEL, padding_side="left")
MATH = MathReward("math", MathSettings(kind="math", weight=1, timeout_seconds=5, **RECIPE["reward"]["math"]))


def rows(split: str) -> list[dict[str, Any]]:
    return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in addition()[split]]


def reward(completion_ids: list[list[int]], label: list[int], **_: Any) -> list[float | None]:
    responses = [
        Response(
            Prompt("", "", "", [], answer, {}),
            Completion(ids, [], "eos" if TOKENIZER.eos_token_id in ids else "length"),
            TOKENIZER.decode(ids, skip_special_tokens=True),
        )
        for ids, answer in zip(completion_ids, label, strict=True)
    ]
    return MATH.score(responses, StepInfo(0, 1)).values


class Evaluation(TrainerCallback):
    def __init__(self, folder: Path, every: int) -> None:
        self._folder, self._every = folder, every

    def on_train_begin(self, *given: Any, **named: Any) -> None:
        self.on_step_end(*given, **named)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def _write(self, line: dict[str, float]) -> None:
        with (self._folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step:
            self._write({"step": state.global_step, "time/step": time.perf_counter() - self._began})
        if state.global_step % self._every:
            return
        started, held_out = time.perf_counter(), rows("test")
        chats = [row["prompt"] for row in held_out]
        inputs = TOKENIZER.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.random.fork_rng():
            torch.manual_seed(args.seed)
            drawn = model.generate(**inputs, do_sample=True, top_k=0, use_cache=True, **RECIPE["generator"])
        rewards = reward(drawn[:, inputs["input_ids"].shape[1] :].tolist(), [row["label"] for row in held_out])
        line = {"step": state.global_step, "eval/reward": statistics.fmean(rewards)}
        self._write(line | {"time/eval": time.perf_counter() - started})


def main(folder: Path, seed: int, eval_every: int, micro_batch: int) -> None:
    assert RECIPE["train"]["batch_size"] == workloads.PROMPTS
    own = {
        "max_completion_length": RECIPE["generator"]["max_new_tokens"],
        "temperature": RECIPE["generator"]["temperature"],
        "learning_rate": RECIPE["optimizer"]["lr"],
        "lr_scheduler_type": RECIPE["optimizer"]["schedule"],
    }
    GRPOTrainer(
        model=workloads.MODEL,
        reward_funcs=reward,
        args=side_trl.settings(folder, RECIPE["train"]["steps"], micro_batch, seed=seed, **own),
        train_dataset=Dataset.from_list(rows("train")),
        callbacks=[Evaluation(folder, eval_every)],
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
