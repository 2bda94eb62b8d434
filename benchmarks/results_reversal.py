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


def plain_scores(model: Path) -> dict[str, float]:
    tokenizer, rows = AutoTokenizer.from_pretrained(model), reversed_words()["test"]
    prompts = [results.chat_ids(tokenizer, row["prompt"]) for row in rows]
    replies = results.replies(results.load(model), prompts, 10, is_greedy=True)
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    scores = [
        score(text, row["label"]) | {"tokens": len(ids)} for text, ids, row in zip(texts, replies, rows, strict=True)
    ]
    return {name: statistics.fmean(each[name] for each in scores) for name in scores[0]}


def main() -> None:
    options, draw = results.parser(__doc__).parse_args(), random.Random(2)
    results.train(start := options.folder / "reversal-start", "recipe=reversal_sft")
    results.show("plain transformers", plain_scores(start / "model"))
    rows = [
        row | {"label": " ".join(draw.sample(words := row["label"].split(), len(words)))}
        for row in reversed_words()["train"]
    ]
    control = f"data.train={results.write_jsonl(options.folder / 'reversal-control.jsonl', rows)}"
    runs: dict[str, list[results.Lines]] = {"GRPO": [], "Control: random labels": []}
    for seed in options.seeds:
        for kept, name, more in zip(runs.values(), ("reversal", "reversal-control"), ([], [control]), strict=True):
            folder = options.folder / f"{name}-{seed}"
            kept.append(results.train(folder, "recipe=reversal", f"model.path={start}/model", f"seed={seed}", *more))
            results.show("logged", {"score": kept[-1][-1]["eval/reward"]})
            results.show("plain transformers", plain_scores(folder / "model"))
    titles = {"Held-out words in the right place": "eval/reward", "Lists wholly right": "eval/reward/function/exact"}
    panels = {
        title: {label: [results.curve(lines, metric) for lines in seeds] for label, seeds in runs.items()}
        for title, metric in titles.items()
    }
    results.draw(options.folder / "reversal.svg", panels)


if __name__ == "__main__":
    main()
