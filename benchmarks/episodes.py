"""Times a GRPO step on episodes of eight turns with a tool, in rlhf and in TRL, and counts what generation computes.

SmolLM2 gets Qwen2.5's chat template, which TRL can parse, and is first taught to turn a book's pages until its end.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import workloads

PAGES = 7  # a call for each, and then the answer
PAGE_WORDS = 40
MAX_TOKENS = 900
TEMPERATURE = 0.7
LESSONS = 24
_WORDS = "the a river stone bird light old house went saw under green small night road city boat wind and of".split()  # noqa: SIM905
_DRAW = random.Random(0)


def read_page(number: int) -> str:
    """Returns a page of the book.

    Args:
        number: The page's number.
    """
    return " ".join(_DRAW.choices(_WORDS, k=PAGE_WORDS)) + (". The end." if number >= PAGES else ". It goes on.")


def question(number: int) -> workloads.Chat:
    return [{"role": "user", "content": f"Read volume {number} to its end."}]


def run_rlhf(*settings: str) -> None:
    from rlhf import run

    if status := run.main(list(settings)):
        sys.exit(status)


def write_jsonl(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def teach(folder: Path) -> None:
    from transformers.utils import get_json_schema
    from trl.chat_template_utils import qwen2_5_chat_template

    def lesson(number: int) -> dict[str, Any]:
        chat: list[dict[str, Any]] = [*question(number)]
        for page in range(1, PAGES + 1):
            call = {"type": "function", "function": {"name": "read_page", "arguments": {"number": page}}}
            chat += [{"role": "assistant", "content": "", "tool_calls": [call]}]
            chat += [{"role": "tool", "name": "read_page", "content": read_page(page)}]
        chat += [{"role": "assistant", "content": "I have read it."}]
        return {"messages": chat, "tools": [get_json_schema(read_page)]}

    (template := folder / "template.jinja").write_text(qwen2_5_chat_template)
    rows = write_jsonl(folder / "lessons.jsonl", list(map(lesson, range(LESSONS))))
    run_rlhf(
        *("algorithm=sft", f"model.path={workloads.MODEL}", f"data.train={rows}", f"data.chat_template={template}"),
        *("train.batch_size=1", f"train.steps={LESSONS}", "optimizer.lr=1e-4", f"output_dir={folder}/taught"),
    )


def count_computed() -> list[int]:
    """Returns a list that gets the number of tokens of each forward pass that keeps no gradient."""
    import torch

    counts, forward = [], torch.nn.Embedding.forward

    def counting(module: torch.nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
        counts.extend([] if torch.is_grad_enabled() else [ids.numel()])
        return forward(module, ids)

    torch.nn.Embedding.forward = counting
    return counts


def in_rlhf(folder: Path) -> dict[str, float]:
    from rlhf.train.loop import TrainingLoop
    from rlhf.types import shared_length

    counts, start = count_computed(), TrainingLoop.run
    TrainingLoop.run = lambda loop: (counts.clear(), start(loop))  # leaves out the probe at start-up
    rows = write_jsonl(folder / "prompts.jsonl", [{"prompt": question(n)} for n in range(workloads.PROMPTS)])
    output = folder / f"rlhf-{time.time():.0f}"
    run_rlhf(
        *(f"model.path={folder}/taught/model", f"data.train={rows}", f"output_dir={output}", "train.steps=1"),
        *("environment=tools", "environment.tools=episodes:read_page", f"environment.max_turns={PAGES + 1}"),
        *("reward=function", "reward.function.path=workloads:random_reward", f"optimizer.lr={workloads.LEARNING_RATE}"),
        *(f"generator.max_new_tokens={MAX_TOKENS}", f"generator.temperature={TEMPERATURE}"),
        *(f"train.batch_size={workloads.PROMPTS}", f"algorithm.group_size={workloads.GROUP_SIZE}"),
    )
    line = json.loads((output / "metrics.jsonl").read_text())
    samples = list(map(json.loads, (output / "samples.jsonl").read_text().splitlines()))
    prompts = list({sample["group"]: sample["prompt_ids"] for sample in samples}.values())
    # An episode's last token is never fed to the model.
    distinct = sum(map(len, prompts)) - (len(prompts) - 1) * shared_length(*prompts)
    distinct += sum(len(sample["completion_ids"]) - 1 for sample in samples)
    return {
        "seconds": line["time/step"],
        "rollout seconds": line["time/generate"] + line["time/environment"],
        "tool calls an episode": line["environment/tool_calls"],
        "tokens after a prompt": sum(len(sample["completion_ids"]) for sample in samples) / len(samples),
        "tokens computed": sum(counts),
        "distinct tokens": distinct,
    }


def in_trl(folder: Path, micro_batch: int) -> dict[str, float]:
    import side_trl
    from datasets import Dataset
    from trl import GRPOTrainer

    counts, stopwatch = count_computed(), side_trl.Stopwatch()
    own = {"max_completion_length": MAX_TOKENS, "learning_rate": workloads.LEARNING_RATE, "temperature": TEMPERATURE}
    trainer = GRPOTrainer(
        model=f"{folder}/taught/model",
        reward_funcs=stopwatch.reward,
        args=side_trl.settings(
            folder / "trl", 1, micro_batch, max_tool_calling_iterations=PAGES, logging_steps=1, **own
        ),
        train_dataset=Dataset.from_list([{"prompt": question(n)} for n in range(workloads.PROMPTS)]),
        callbacks=[stopwatch],
        tools=[read_page],
    )
    trainer.train()
    (step,) = stopwatch.steps
    return {
        "seconds": step.seconds,
        "rollout seconds": step.rollout_seconds,
        "tool calls an episode": trainer.state.log_history[0]["tools/call_frequency"],
        "tokens after a prompt": step.response_tokens / (workloads.PROMPTS * workloads.GROUP_SIZE),
        "tokens computed": sum(counts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the taught model, which later runs reuse")
    parser.add_argument("--side", choices=["teach", "rlhf", "trl"], help="this part alone")
    parser.add_argument("--trl-micro-batch", type=int, default=1, help="sequences a pass")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.side is None:
        for side in ("teach", "rlhf", "trl"):
            subprocess.run([sys.executable, *sys.argv, f"--side={side}"], check=True)
    elif options.side == "teach":
        teach(options.folder)
    else:
        found = in_rlhf(options.folder) if options.side == "rlhf" else in_trl(options.folder, options.trl_micro_batch)
        found["peak GB"] = workloads.peak_bytes() / 1e9
        print(f"{options.side}: " + ", ".join(f"{name} {value:.6g}" for name, value in found.items()), flush=True)


if __name__ == "__main__":
    main()
