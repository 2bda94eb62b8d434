"""PPO's critic learns to foresee the reward, in `recipe=ppo_sentiment` with a longer run and a faster critic.

Plain transformers samples the export on held-out openings, and compares the critic's values with what each token really
went on to earn. The controls know only a token's position, or only its opening, and are fitted on those very samples.
"""

import statistics
import warnings
from pathlib import Path
from typing import Any

import results
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModel, AutoTokenizer, pipeline

from rlhf.data.generated import review_openings

MODEL, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STEPS, TOKENS, SAMPLES, KL_COEF = 100, 16, 8, 0.05
SETTINGS = (
    *("recipe=ppo_sentiment", f"train.steps={STEPS}", "train.batch_size=16", "algorithm.group_size=2"),
    *("algorithm.critic.lr=1e-4", "optimizer.lr=5e-6", "optimizer.schedule=linear", "data.eval=null"),
)


def load_critic(checkpoint: Path) -> tuple[Any, torch.nn.Linear]:
    body = AutoModel.from_pretrained(MODEL).requires_grad_(False)
    head = torch.nn.Linear(body.config.hidden_size, 1).requires_grad_(False)
    tensors = {f"critic/weight/network.transformer.{name}": each for name, each in body.state_dict().items()}
    tensors |= {f"critic/weight/value_head.{name}": each for name, each in head.state_dict().items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=checkpoint / "state", no_dist=True)
    return body, head


def explained(returns: torch.Tensor, values: torch.Tensor) -> float:
    return float(1 - (returns - values).var() / returns.var())


def means_by(groups: torch.Tensor, returns: torch.Tensor) -> torch.Tensor:
    return (groups.bincount(returns) / groups.bincount())[groups]


def plain_scores(folder: Path) -> dict[str, float]:
    tokenizer, policy, reference = AutoTokenizer.from_pretrained(MODEL), *map(results.load, (folder / "model", MODEL))
    body, head = load_critic(folder / f"checkpoints/step-{STEPS}")
    prompts = [tokenizer.encode(row["prompt"]) for row in review_openings()["test"] for _ in range(SAMPLES)]
    pairs = list(zip(prompts, results.replies(policy, prompts, TOKENS), strict=True))
    texts = [tokenizer.decode(prompt + reply, skip_special_tokens=True) for prompt, reply in pairs]
    verdicts = pipeline("text-classification", CLASSIFIER, device="cpu")(texts, batch_size=32)
    rewards = [each["score"] if each["label"] == "POSITIVE" else 1 - each["score"] for each in verdicts]
    columns = []
    for number, ((prompt, reply), reward) in enumerate(zip(pairs, rewards, strict=True)):
        costs = KL_COEF * (results.logprobs(policy, prompt, reply) - results.logprobs(reference, prompt, reply))
        values = head(body(torch.tensor([prompt + reply[:-1]])).last_hidden_state[0, -len(reply) :])[:, 0]
        opening = torch.full([len(reply)], number // SAMPLES)
        columns.append((reward - costs.flip(0).cumsum(0).flip(0), values, torch.arange(len(reply)), opening))
    returns, values, positions, openings = map(torch.cat, zip(*columns, strict=True))
    is_late = positions >= TOKENS // 2
    return {
        "reward": statistics.fmean(rewards),
        "explained variance": explained(returns, values),
        "in the first half": explained(returns[~is_late], values[~is_late]),
        "in the second": explained(returns[is_late], values[is_late]),
        "by position": explained(returns, means_by(positions, returns)),
        "by opening": explained(returns, means_by(openings, returns)),
    }


def main() -> None:
    options, runs = results.parser(__doc__).parse_args(), []
    for seed in options.seeds:
        runs.append(results.train(folder := options.folder / f"critic-{seed}", *SETTINGS, f"seed={seed}"))
        logged = results.curve(runs[-1], "critic/explained_variance")[1]
        results.show("logged", {"explained variance in the last 20 steps": statistics.fmean(logged[-20:])})
        results.show("plain transformers", plain_scores(folder))
    titles = {"Explained variance, before each step": "critic/explained_variance", "Reward": "reward"}
    panels = {title: {"": [results.curve(lines, metric) for lines in runs]} for title, metric in titles.items()}
    results.draw(options.folder / "critic.svg", panels)


if __name__ == "__main__":
    main()
