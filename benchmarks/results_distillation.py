"""On-policy distillation, without a reward, from the model that `recipe=reversal` has trained into the one it began as.

Plain transformers measures the exact KL to the teacher, over the whole vocabulary. Two controls rule out easier ways
to lower it: the student is also held to the texts that it wrote before training, and the untrained one is sharpened.
"""

from typing import Any

import results
import torch
from results_reversal import TOKENS, plain_scores, train_grpo, train_start
from transformers import AutoTokenizer

from rlhf.data.generated import reversed_words

TEMPERATURES = (1.0, 0.7, 0.5)
SETTINGS = (
    *("algorithm=on_policy_distill", "data=reversed_words", f"generator.max_new_tokens={TOKENS}"),
    *("train.batch_size=8", "train.steps=20", "train.eval_every=10", "optimizer.lr=3e-5", "optimizer.schedule=linear"),
)


def distributions(model: Any, prompts: list[list[int]], replies: list[list[int]]) -> torch.Tensor:
    return torch.cat([results.distributions(model, *each) for each in zip(prompts, replies, strict=True)])


def kl(student: torch.Tensor, teacher: torch.Tensor) -> float:
    return float((student.exp() * (student - teacher)).sum(-1).mean())


def main() -> None:
    options = results.parser(__doc__).parse_args()
    start_path, teacher_path = train_start(options.folder), train_grpo(options.folder, seed=0)[0]
    tokenizer, start, teacher = (
        AutoTokenizer.from_pretrained(start_path),
        *map(results.load, (start_path, teacher_path)),
    )
    prompts = [results.chat_ids(tokenizer, row["prompt"]) for row in reversed_words()["test"]]
    first_texts = results.replies(start, prompts, TOKENS)
    before, taught = (distributions(model, prompts, first_texts) for model in (start, teacher))
    sharpened = {f"KL at temperature {each}": kl((before / each).log_softmax(-1), taught) for each in TEMPERATURES}
    results.show("the start", sharpened)
    runs = []
    for seed in options.seeds:
        models = f"model.path={start_path}", f"algorithm.teacher.path={teacher_path}"
        runs.append(
            results.train(folder := options.folder / f"distillation-{seed}", *SETTINGS, *models, f"seed={seed}")
        )
        logged = results.curve(runs[-1], "eval/teacher_kl")[1]
        results.show("logged", {"before": logged[0], "after": logged[-1]})
        texts = results.replies(student := results.load(folder / "model"), prompts, TOKENS)
        figures = {
            "KL": kl(*(distributions(model, prompts, texts) for model in (student, teacher))),
            "KL on the start's texts": kl(distributions(student, prompts, first_texts), taught),
        }
        results.show("plain transformers", figures | plain_scores(folder / "model"))
    titles = {"KL a token to the teacher, in training": "teacher_kl", "Held out": "eval/teacher_kl"}
    panels = {title: {"": [results.curve(lines, metric) for lines in runs]} for title, metric in titles.items()}
    results.draw(options.folder / "distillation.svg", panels)


if __name__ == "__main__":
    main()
