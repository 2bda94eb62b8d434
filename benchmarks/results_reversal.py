"""GRPO teaches a skill, reversing a list of words, to a model that knows only the reply's format.

The control is the same run with each label's words in a random order, which rewards the format and nothing else.
"""

import random
import statistics
from pathlib import Path

import results
from transformers import AutoTokenizer

from rlhf.conf.recipe.reversal import score
from rlhf.data.generated import reversed_words

TOKENS = 10


def plain_scores(model: Path) -> dict[str, float]:
    tokenizer, rows = AutoTokenizer.from_pretrained(model), reversed_words()["test"]
    prompts = [results.chat_ids(tokenizer, row["prompt"]) for row in rows]
    replies = results.replies(results.load(model), prompts, TOKENS, is_greedy=True)
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    scores = [
        score(text, row["label"]) | {"tokens": len(ids)} for text, ids, row in zip(texts, replies, rows, strict=True)
    ]
    return {name: statistics.fmean(each[name] for each in scores) for name in scores[0]}


def train_start(folder: Path) -> Path:
    """Returns the model that knows the format, and trains it if it isn't there yet."""
    if not (model := folder / "reversal-start/model").exists():
        results.train(model.parent, "recipe=reversal_sft")
    return model


def train_grpo(folder: Path, seed: int, is_control: bool = False) -> tuple[Path, results.Lines]:
    """Returns the trained model and the run's metrics."""
    settings, name = [f"model.path={train_start(folder)}", f"seed={seed}"], "reversal"
    if is_control:
        draw, name = random.Random(2), "reversal-control"
        rows = [
            row | {"label": " ".join(draw.sample(words := row["label"].split(), len(words)))}
            for row in reversed_words()["train"]
        ]
        data = results.write_jsonl(folder / f"{name}.jsonl", rows)
        settings += [f"data.train={data}", "data.eval=generated:reversed_words"]
    return folder / f"{name}-{seed}/model", results.train(folder / f"{name}-{seed}", "recipe=reversal", *settings)


def main() -> None:
    options = results.parser(__doc__).parse_args()
    results.show("plain transformers", plain_scores(train_start(options.folder)))
    runs: dict[str, list[results.Lines]] = {"GRPO": [], "Control: random labels": []}
    for seed in options.seeds:
        for kept, is_control in zip(runs.values(), (False, True), strict=True):
            model, lines = train_grpo(options.folder, seed, is_control)
            kept.append(lines)
            results.show("logged", {"score": lines[-1]["eval/reward"]})
            results.show("plain transformers", plain_scores(model))
    titles = {"Held-out words in the right place": "eval/reward", "Lists wholly right": "eval/reward/function/exact"}
    panels = {
        title: {label: [results.curve(lines, metric) for lines in seeds] for label, seeds in runs.items()}
        for title, metric in titles.items()
    }
    results.draw(options.folder / "reversal.svg", panels)


if __name__ == "__main__":
    main()
