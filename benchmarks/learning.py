"""Trains a reward model, DPO and a process reward model on public data, and scores what was held out.

Plain transformers scores the saved models. An interval is the middle 95% of a bootstrap over held-out prompts.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import offline_rows
import torch
import transformers
from workloads import MODEL

from rlhf import run

CLEAR_DIFFERENCE = 1.0  # between two mean ratings, which run from -4 to 4
Outcomes = list[tuple[object, float]]  # a prompt, and 1 for right, 0 for wrong or a half for a tie


def train(rows: list[dict[str, Any]], *settings: str, kind: Any) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "train.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
        common = [f"data.train={data}", f"data.cache_dir={scratch}", f"output_dir={scratch}/run"]
        if status := run.main([*common, "model.gradient_checkpointing=false", "optimizer.schedule=linear", *settings]):
            sys.exit(status)
        return kind.from_pretrained(f"{scratch}/run/model")


def show(title: str, outcomes: Outcomes) -> None:
    by_prompt, draw = defaultdict(list), random.Random(0)
    for prompt, outcome in outcomes:
        by_prompt[prompt].append(outcome)
    groups = list(by_prompt.values())
    means = sorted(statistics.fmean(x for g in draw.choices(groups, k=len(groups)) for x in g) for _ in range(2000))
    mean = statistics.fmean(outcome for _, outcome in outcomes)
    print(f"{title}: {mean:.3f} ({means[50]:.3f} to {means[-51]:.3f}) of {len(outcomes)}", flush=True)


def win(difference: float) -> float:
    return (difference > 0) + (difference == 0) / 2


def rated_pairs(folder: Path) -> list[dict[str, str]]:
    """Pairs the rated sentences at random, each at most once, and keeps the pairs whose ratings clearly differ."""
    lines = (folder / "movie_review_sentiment.tsv").read_text(encoding="utf-8").splitlines()
    rated = list({text: float(rating) for _, rating, text in (line.split("\t", 2) for line in lines)}.items())
    random.Random(0).shuffle(rated)
    couples = (sorted(couple, key=lambda each: -each[1]) for couple in zip(rated[::2], rated[1::2], strict=False))
    return [{"chosen": a, "rejected": b} for (a, high), (b, low) in couples if high - low >= CLEAR_DIFFERENCE]


def reward_model(folder: Path, tokenizer: Any) -> None:
    pairs, settings = rated_pairs(folder), ["algorithm=reward_model", "optimizer.lr=5e-5"]
    model = train(pairs[400:1040], *settings, kind=transformers.AutoModelForSequenceClassification)

    @torch.no_grad()
    def lead(pair: dict[str, str]) -> float:
        chosen, rejected = model(**tokenizer(list(pair.values()), padding=True, return_tensors="pt")).logits
        return float(chosen - rejected)

    tokenizer.pad_token_id = model.config.pad_token_id
    show("Reward model", [(pair["chosen"], win(lead(pair))) for pair in pairs[:400]])
    show("  The longer", [(pair["chosen"], win(len(pair["chosen"]) - len(pair["rejected"]))) for pair in pairs[:400]])


def dpo(folder: Path, tokenizer: Any) -> None:
    def tokens(pair: dict[str, Any], side: str) -> tuple[list[int], list[int]]:
        prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
        return prompt, [*tokenizer.encode(pair[side]), tokenizer.eos_token_id]

    sides, pairs = ("chosen", "rejected"), []
    for chat, replies in offline_rows.exchanges(folder, "pandalm"):
        pair = {"prompt": chat} | {side: str(text).strip() for side, text in replies.items()}
        is_usable = pair["chosen"] and pair["rejected"] and pair["chosen"] != pair["rejected"]
        if is_usable and all(sum(map(len, tokens(pair, side))) <= 160 for side in sides):
            pairs.append(pair)
    questions = sorted({pair["prompt"][0]["content"] for pair in pairs})
    held_out = set(random.Random(0).sample(questions, len(questions) // 3))
    seen, unseen = ([p for p in pairs if (p["prompt"][0]["content"] in held_out) == is_held] for is_held in (0, 1))
    kind = transformers.AutoModelForCausalLM
    models = train(seen, "algorithm=dpo", "optimizer.lr=1e-5", kind=kind), kind.from_pretrained(MODEL, dtype="float32")

    @torch.no_grad()
    def ratio(prompt: list[int], reply: list[int]) -> float:
        logits = (model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0] for model in models)
        policy, reference = (each.log_softmax(-1)[range(len(reply)), reply].sum() for each in logits)
        return float(policy - reference)

    leads = [(str(p["prompt"]), ratio(*tokens(p, "chosen")) - ratio(*tokens(p, "rejected"))) for p in unseen]
    show(f"DPO after {len(seen)} pairs", [(prompt, win(lead)) for prompt, lead in leads])
    show("  The longer", [(str(p["prompt"]), win(len(p["chosen"]) - len(p["rejected"]))) for p in unseen])


def prm(folder: Path, tokenizer: Any) -> None:
    rows = list(map(json.loads, (folder / "bigbench_mistake_arithmetic.jsonl").read_text("utf-8").splitlines()))
    random.Random(0).shuffle(rows)
    unseen, seen, solutions = rows[:100], rows[100:], []
    for row in seen:  # nothing is known of the steps after the first mistake
        first = row["mistake_index"]
        steps = row["steps"][: None if first is None else first + 1]
        solutions.append({"prompt": row["input"], "steps": steps, "labels": [at != first for at in range(len(steps))]})
    settings = ["algorithm=prm", "data.chat_template=none", "optimizer.lr=5e-5", "train.batch_size=8"]
    model = train(solutions, *settings, kind=transformers.AutoModelForTokenClassification)

    @torch.no_grad()
    def first_mistake(row: dict[str, Any]) -> int | None:
        ids, ends = tokenizer.encode(row["input"]), []
        for step in row["steps"]:
            ids += tokenizer.encode(step) + tokenizer.encode("\n")
            ends.append(len(ids) - 1)
        is_good = model(torch.tensor([ids])).logits[0, ends].argmax(-1).tolist()
        return None if all(is_good) else is_good.index(0)

    ((usual, _),) = Counter(row["mistake_index"] for row in seen).most_common(1)
    show("First mistake", [(row["input"], first_mistake(row) == row["mistake_index"]) for row in unseen])
    show(f"  Always {usual}", [(row["input"], usual == row["mistake_index"]) for row in unseen])


TASKS = {"reward_model": reward_model, "dpo": dpo, "prm": prm}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the three files that docs/results.md names")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    options = parser.parse_args()
    for task in options.tasks:
        TASKS[task](options.folder, transformers.AutoTokenizer.from_pretrained(MODEL))
