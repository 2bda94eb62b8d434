"""What the sides of the GRPO benchmarks are asked to do, and how they report it."""

import json
import os
import random
import resource
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

MODEL_VARIABLE = "BENCHMARK_MODEL"  # tells the sides' processes of another model
MODEL = os.environ.get(MODEL_VARIABLE, "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPTS = 4
GROUP_SIZE = 8
MAX_NEW_TOKENS = 64
LEARNING_RATE = 1e-6
SOLVED_EXAMPLES = 3
DATA_HELP = "GSM8K's training set as JSONL (default: openai/gsm8k from the Hub)"

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

Chat = list[dict[str, str]]

_REWARDS = random.Random(0)


@dataclass(frozen=True)
class Workload:
    """One GRPO step. `trl_micro_batches` has the sequences a pass at which TRL is fastest on two cores."""

    examples: Literal["none", "shared", "own"] = "none"  # the solved problems before each question
    prompts: int = PROMPTS
    max_new_tokens: int = MAX_NEW_TOKENS
    precision: str = "fp32"
    trl_micro_batches: tuple[int, ...] = (4,)


WORKLOADS = {
    "short": Workload(),
    "short_bf16": Workload(precision="bf16"),
    "long_responses": Workload(prompts=2, max_new_tokens=384, trl_micro_batches=(1, 2)),
    "long": Workload(examples="shared", trl_micro_batches=(1,)),
    "long_own": Workload(examples="own", trl_micro_batches=(1,)),
}


@dataclass(frozen=True)
class Step:
    seconds: float
    rollout_seconds: float
    response_tokens: int


def problems(file: str | None) -> list[dict[str, str]]:
    from rlhf.data.sources import DataSource
    from rlhf.errors import UserError

    source = DataSource("--data", file or "openai/gsm8k", None if file else "main", None, "train")
    try:
        return [row.values for row in source.rows() if not row.fault]
    except UserError as error:
        sys.exit(str(error))


def use_hybrid(folder: str) -> None:
    """Replaces the model by one of 108M random weights, in Qwen3.5's architecture and the proportions of its 0.8B."""
    global MODEL
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
    config = Qwen3_5TextConfig(**sizes, **heads, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    MODEL = os.environ[MODEL_VARIABLE] = folder


def chats(problems: list[dict[str, str]], workload: str, count: int | None = None) -> list[Chat]:
    """By default one step's. Every step then repeats them, so both sides do the same work whatever their shuffle."""
    kind, count = WORKLOADS[workload].examples, count or WORKLOADS[workload].prompts

    def preamble(number: int) -> str:
        first = (1 + number) * SOLVED_EXAMPLES + count if kind == "own" else 0
        examples = problems[first : first + SOLVED_EXAMPLES]
        solved = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
        return "" if kind == "none" else f"{solved}Question: "

    questions = problems[SOLVED_EXAMPLES : SOLVED_EXAMPLES + count]
    return [[{"role": "user", "content": preamble(n) + row["question"]}] for n, row in enumerate(questions)]


def random_reward(completions: list[object], **_: object) -> list[float]:
    """Random, so that no group is constant and no response can be skipped."""
    return [_REWARDS.random() for _ in completions]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def write_result(path: Path, steps: list[Step]) -> None:
    path.write_text(json.dumps({"steps": [asdict(step) for step in steps], "peak_bytes": peak_bytes()}))
