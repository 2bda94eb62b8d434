"""DPO learns which of two sentences from film reviews people rated the kinder, here and in TRL on the same batches.

Plain transformers scores both exports. The trivial baselines are the longer sentence, and the one that the start
already finds the likelier, and the opposite of each.
"""

import statistics
from pathlib import Path
from typing import Any

import results
from learning import rated_pairs, show, win
from transformers import AutoTokenizer
from workloads import MODEL

from rlhf.data.order import RowOrder

PROMPT = "From a film review:"
STEPS, BATCH_SIZE, HELD_OUT, LEARNING_RATE = 30, 16, 200, 3e-5
SIDES = ("chosen", "rejected")
SETTINGS = (
    *("algorithm=dpo", "data.chat_template=none", f"train.batch_size={BATCH_SIZE}", f"optimizer.lr={LEARNING_RATE}"),
    *("optimizer.schedule=linear", "algorithm.reference.cache=true", "train.eval_every=15"),
)


def sums(model: str | Path, pairs: list[dict[str, str]]) -> list[list[tuple[float, int]]]:
    """Returns the summed log-prob and the length of each pair's two sides."""
    tokenizer, network = AutoTokenizer.from_pretrained(MODEL), results.load(model)

    def of(text: str) -> tuple[float, int]:
        reply = [*tokenizer.encode(text), tokenizer.eos_token_id]
        return float(results.logprobs(network, tokenizer.encode(PROMPT), reply).sum()), len(reply)

    return [[of(pair[side]) for side in SIDES] for pair in pairs]


def train_in_trl(folder: Path, rows: list[dict[str, Any]], seed: int) -> results.Lines:
    order = RowOrder(len(rows), BATCH_SIZE, seed)
    data = results.write_jsonl(folder / "rows.jsonl", [rows[row] for _ in range(STEPS) for row in order.take()])
    if not (folder / "metrics.jsonl").exists():
        results.python(Path(__file__).with_name("results_dpo_trl.py"), data, BATCH_SIZE, LEARNING_RATE)
    return results.read_jsonl(folder / "metrics.jsonl")


def main() -> None:
    parser = results.parser(__doc__)
    parser.add_argument("data", type=Path, help="a folder with VADER's rated sentences, as movie_review_sentiment.tsv")
    options = parser.parse_args()
    pairs = [{"prompt": PROMPT} | {side: f" {pair[side]}" for side in SIDES} for pair in rated_pairs(options.data)]
    held_out, rows = pairs[:HELD_OUT], pairs[HELD_OUT : HELD_OUT + STEPS * BATCH_SIZE]
    data = [
        f"data.{name}={results.write_jsonl(options.folder / f'dpo-{name}.jsonl', each)}"
        for name, each in {"train": rows, "eval": held_out}.items()
    ]
    start = sums(MODEL, held_out)
    baselines = {
        "The longer": [win(chosen[1] - rejected[1]) for chosen, rejected in start],
        "The likelier a token": [win(a[0] / a[1] - b[0] / b[1]) for a, b in start],
    }
    baselines |= {f"{name}, reversed": [1 - won for won in wins] for name, wins in baselines.items()}
    for name, wins in baselines.items():
        show(name, list(enumerate(wins)))
    best = max(baselines.values(), key=sum)
    runs: dict[str, list[results.Lines]] = {"rlhf": [], "TRL": []}
    for seed in options.seeds:
        ours, theirs = options.folder / f"dpo-{seed}", options.folder / f"dpo-trl-{seed}"
        runs["rlhf"].append(results.train(ours, *SETTINGS, *data, f"seed={seed}"))
        runs["TRL"].append(train_in_trl(theirs, rows, seed))
        losses = zip(*(results.curve(each[-1], "loss")[1] for each in runs.values()), strict=True)
        print(f"  the losses differ by at most {max(abs(a - b) for a, b in losses):.1e}")
        results.show("logged", {"accuracy": runs["rlhf"][-1][-1]["eval/accuracy"]})
        for name, folder in {"rlhf": ours, "TRL": theirs}.items():
            both = zip(sums(folder / "model", held_out), start, strict=True)
            wins = [win((a[0] - a_start[0]) - (b[0] - b_start[0])) for (a, b), (a_start, b_start) in both]
            show(f"  {name}", list(enumerate(wins)))
            show("    less the best baseline", list(enumerate(a - b for a, b in zip(wins, best, strict=True))))
            shares = {
                name: statistics.fmean(won for won, (a, b) in zip(wins, start, strict=True) if (a[1] > b[1]) == longer)
                for name, longer in {"the longer": True, "not": False}.items()
            }
            results.show("  where the chosen is", shares)
    panels = {
        "Loss": {name: [results.curve(lines, "loss") for lines in seeds] for name, seeds in runs.items()},
        "Held-out pairs ranked rightly": {"": [results.curve(lines, "eval/accuracy") for lines in runs["rlhf"]]},
    }
    results.draw(options.folder / "dpo.svg", panels)


if __name__ == "__main__":
    main()
