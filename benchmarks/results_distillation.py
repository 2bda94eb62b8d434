"""On-policy distillation from SmolLM2-360M-Instruct into the 135M, on the start of answers to GSM8K's questions.

Plain transformers measures the exact KL to the teacher, over the whole vocabulary. Two controls rule out easier ways
to lower it: the student is also held to the texts that it wrote before training, and the untrained one is sharpened.
"""

from pathlib import Path
from typing import Any

import results
import torch
from transformers import AutoTokenizer
from workloads import MODEL

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS, HELD_OUT = 32, 64
TEMPERATURES = (1.0, 0.9, 0.8, 0.7, 0.6)
SETTINGS = (
    *("algorithm=on_policy_distill", f"algorithm.teacher.path={TEACHER}", f"generator.max_new_tokens={TOKENS}"),
    *("train.batch_size=4", "train.steps=40", "train.eval_every=20", f"data.eval_rows={HELD_OUT}"),
    *("optimizer.lr=5e-5", "optimizer.schedule=linear"),
)


def distributions(model: Any, prompts: list[list[int]], replies: list[list[int]]) -> torch.Tensor:
    return torch.cat([results.distributions(model, *each) for each in zip(prompts, replies, strict=True)])


def kl(student: torch.Tensor, teacher: torch.Tensor) -> float:
    return float((student.exp() * (student - teacher)).sum(-1).mean())


def main() -> None:
    parser = results.parser(__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K as gsm8k_train.jsonl and gsm8k_test.jsonl")
    options = parser.parse_args()
    train, test = (options.data / f"gsm8k_{split}.jsonl" for split in ("train", "test"))
    tokenizer, teacher, start = AutoTokenizer.from_pretrained(MODEL), results.load(TEACHER), results.load(MODEL)
    prompts = [results.chat_ids(tokenizer, row["question"]) for row in results.read_jsonl(test)[:HELD_OUT]]
    first_texts = results.replies(start, prompts, TOKENS)
    before, taught = (distributions(model, prompts, first_texts) for model in (start, teacher))
    sharpened = {f"KL at temperature {each}": kl((before / each).log_softmax(-1), taught) for each in TEMPERATURES}
    results.show("the start", sharpened | {"tokens": len(before) / HELD_OUT})
    runs = []
    for seed in options.seeds:
        folder = options.folder / f"distillation-{seed}"
        runs.append(results.train(folder, *SETTINGS, f"data.train={train}", f"data.eval={test}", f"seed={seed}"))
        logged = results.curve(runs[-1], "eval/teacher_kl")[1]
        results.show("logged", {"before": logged[0], "after": logged[-1]})
        texts = results.replies(student := results.load(folder / "model"), prompts, TOKENS)
        figures = {
            "KL": kl(*(distributions(model, prompts, texts) for model in (student, teacher))),
            "KL on the start's texts": kl(distributions(student, prompts, first_texts), taught),
            "tokens": sum(map(len, texts)) / HELD_OUT,
        }
        results.show("plain transformers", figures)
    titles = {"KL a token to the teacher, in training": "teacher_kl", "Held out": "eval/teacher_kl"}
    panels = {title: {"": [results.curve(lines, metric) for lines in runs]} for title, metric in titles.items()}
    results.draw(options.folder / "distillation.svg", panels)


if __name__ == "__main__":
    main()
