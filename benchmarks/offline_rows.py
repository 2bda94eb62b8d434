"""Public data as text that has been through the chat template, so that both sides make the same tokens of it."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from workloads import MODEL

FILES = {
    "gsm8k": "gsm8k_train.jsonl",
    "sharegpt": "sharegpt_preference_pairs.json",
    "pandalm": "pandalm_human_preferences.json",
}
MAX_TOKENS = 1024  # TRL's default, past which it cuts a row
_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}

Exchange = tuple[list[dict[str, str]], dict[str, Any]]


def exchanges(folder: Path, name: str) -> Iterator[Exchange]:
    text = (folder / FILES[name]).read_text(encoding="utf-8")
    for row in map(json.loads, text.splitlines()) if name == "gsm8k" else json.loads(text):
        if name == "gsm8k":
            yield [{"role": "user", "content": row["question"]}], {"completion": row["answer"]}
        elif name == "sharegpt":
            chat = [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in row["conversations"]]
            yield chat, {side: row[side]["value"] for side in ("chosen", "rejected")}
        else:
            votes = [row[f"annotator{n}"] for n in (1, 2, 3)]
            for better in (winner for winner in (1, 2) if votes.count(winner) > 1):
                question = f"{row['instruction']}\n\n{row['input']}".strip()
                replies = {"chosen": row[f"response{better}"], "rejected": row[f"response{3 - better}"]}
                yield [{"role": "user", "content": question}], replies


def one_step(folder: Path, name: str, count: int) -> tuple[list[dict[str, str]], int]:
    """A seeded draw of the rows that neither side would cut or drop, and their tokens. Every step repeats them."""
    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), []
    for chat, replies in exchanges(folder, name):
        if all(isinstance(text, str) and text.strip() for text in replies.values()):
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            row = {"prompt": prompt} | {side: text.strip() + tokenizer.eos_token for side, text in replies.items()}
            lengths = [len(ids) for ids in tokenizer(list(row.values()))["input_ids"]]
            if lengths[0] + max(lengths[1:]) <= MAX_TOKENS and len(set(row.values())) == len(row):
                rows.append((row, sum(lengths)))
    drawn = random.Random(0).sample(rows, count)
    return [row for row, _ in drawn], sum(tokens for _, tokens in drawn)
