"""What both sides of the GRPO benchmark are asked to do, and how they report it."""

import json
import random
import resource
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 4
GROUP_SIZE = 8
MAX_NEW_TOKENS = 64
LEARNING_RATE = 1e-6
SOLVED_EXAMPLES = 3

_REWARDS = random.Random(0)


@dataclass(frozen=True)
class Step:
    seconds: float
    rollout_seconds: float
    response_tokens: int


def chats(problems: list[dict[str, str]], workload: str) -> list[list[dict[str, str]]]:
    """The prompts of one step. Every step repeats them, so both sides do the same work whatever their shuffle."""
    examples, questions = problems[:SOLVED_EXAMPLES], problems[SOLVED_EXAMPLES : SOLVED_EXAMPLES + PROMPTS]
    solved = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
    preamble = f"{solved}Question: " if workload == "long" else ""
    return [[{"role": "user", "content": preamble + row["question"]}] for row in questions]


def random_reward(completions: list[object], **_: object) -> list[float]:
    """Random, so that no group is constant and no response can be skipped."""
    return [_REWARDS.random() for _ in completions]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def write_result(path: Path, steps: list[Step]) -> None:
    path.write_text(json.dumps({"steps": [asdict(step) for step in steps], "peak_bytes": peak_bytes()}))
