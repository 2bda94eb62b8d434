"""PPO's critic learns to foresee a sentiment classifier's reward, starting from a head of zeros.

Plain transformers samples the export on held-out openings, and compares the critic's values with what each token really
went on to earn. The controls know only a token's position, or only its opening, and are fitted on those very samples.
The ceiling is what a perfect critic would explain: the correlation of the returns of two ways to go on from a token.
"""

import random
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import results
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModel, AutoTokenizer, pipeline

from rlhf.data.generated import review_openings

MODEL, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS, KL_COEF, RESPONSES_PER_STEP, CRITIC_LR, HELD_OUT_SAMPLES = 16, 0.05, 32, 1e-4, 8
SETTINGS = (
    *("recipe=ppo_sentiment", "train.batch_size=16", "algorithm.group_size=2", f"algorithm.critic.lr={CRITIC_LR}"),
    *("optimizer.schedule=linear", "data.eval=null"),
)


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    reply: list[int]
    reward: float
    returns: torch.Tensor  # what is earned from each token on, less the KL term


class Sampler:
    """The exported policy, its reference and the reward, in plain transformers."""

    def __init__(self, policy: Path, reference: str | Path) -> None:
        self._policy, self._reference = results.load(policy), results.load(reference)
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self._classify = pipeline("text-classification", CLASSIFIER, device="cpu")

    def sample(self, split: str, count: int) -> list[Sample]:
        rows = review_openings()[split]
        return self.go_on([(self._tokenizer.encode(rows[n % len(rows)]["prompt"]), []) for n in range(count)], seed=0)

    def go_on(self, starts: list[tuple[list[int], list[int]]], seed: int) -> list[Sample]:
        """Finishes replies that have begun."""
        drawn = results.replies(self._policy, [prompt + begun for prompt, begun in starts], TOKENS, seed=seed)
        pairs = [(prompt, (begun + rest)[:TOKENS]) for (prompt, begun), rest in zip(starts, drawn, strict=True)]
        texts = [self._tokenizer.decode(prompt + reply, skip_special_tokens=True) for prompt, reply in pairs]
        samples = []
        for (prompt, reply), verdict in zip(pairs, self._classify(texts, batch_size=32), strict=True):
            reward = verdict["score"] if verdict["label"] == "POSITIVE" else 1 - verdict["score"]
            own, other = (results.logprobs(model, prompt, reply) for model in (self._policy, self._reference))
            samples.append(Sample(prompt, reply, reward, reward - KL_COEF * (own - other).flip(0).cumsum(0).flip(0)))
        return samples

    def ceiling(self, samples: list[Sample]) -> float:
        places = [(sample, place) for sample in samples for place in range(len(sample.reply))]
        places = random.Random(0).sample(places, 2 * len(samples))
        again = self.go_on([(sample.prompt, sample.reply[:place]) for sample, place in places], seed=1)
        both = [(float(a.returns[place]), float(b.returns[place])) for (a, place), b in zip(places, again, strict=True)]
        return statistics.correlation(*zip(*both, strict=True))


class Critic(torch.nn.Module):
    def __init__(self, start: str | Path) -> None:
        super().__init__()
        self.body = AutoModel.from_pretrained(start)
        self.head = torch.nn.Linear(self.body.config.hidden_size, 1)

    def forward(self, samples: list[Sample]) -> torch.Tensor:
        """Returns the value of every token of the replies. Padding comes after a sequence, so it changes nothing."""
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.prompt + each.reply[:-1]) for each in samples], True)
        rows = zip(self.head(self.body(ids).last_hidden_state)[..., 0], samples, strict=True)
        return torch.cat([row[len(each.prompt) - 1 :][: len(each.reply)] for row, each in rows])

    def load(self, checkpoint: Path) -> "Critic":
        tensors = {f"critic/weight/network.transformer.{name}": each for name, each in self.body.state_dict().items()}
        tensors |= {f"critic/weight/value_head.{name}": each for name, each in self.head.state_dict().items()}
        with warnings.catch_warnings(action="ignore"):
            dcp.load(tensors, checkpoint_id=checkpoint / "state", no_dist=True)
        return self

    def fit(self, samples: list[Sample]) -> "Critic":
        """Regresses the values to the returns in one pass, with the run's updates and learning rate."""
        for weight in self.head.parameters():
            torch.nn.init.zeros_(weight)
        adam, size = (
            torch.optim.AdamW(self.parameters(), CRITIC_LR, weight_decay=0, fused=True),
            RESPONSES_PER_STEP // 2,
        )
        for start in range(0, len(samples), size):
            adam.param_groups[0]["lr"], batch = CRITIC_LR * (1 - start / len(samples)), samples[start : start + size]
            ((self(batch) - torch.cat([each.returns for each in batch])).square().mean() / 2).backward()
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1)
            adam.step()
            adam.zero_grad()
        return self


@torch.no_grad()
def explained(samples: list[Sample], critic: Critic) -> float:
    returns = torch.cat([each.returns for each in samples])
    return float(1 - (returns - critic(samples)).var() / returns.var())


def explained_by(samples: list[Sample], key: Callable[[Sample, int], int]) -> float:
    """Returns what the mean return explains, of the tokens that have the same `key(sample, position)`."""
    keys = torch.tensor([key(each, position) for each in samples for position in range(len(each.reply))])
    groups, returns = keys.unique(return_inverse=True)[1], torch.cat([each.returns for each in samples])
    return float(1 - (returns - (groups.bincount(returns) / groups.bincount())[groups]).var() / returns.var())


def main() -> None:
    parser = results.parser(__doc__)
    parser.add_argument("--free-text", action="store_true", help="start from distilgpt2 itself, and not after SFT")
    options, runs = parser.parse_args(), []
    if options.free_text:
        name, start, steps, rate = "critic-free-text", MODEL, 100, 5e-6
    else:
        name, start, steps, rate = "critic", options.folder / "critic-start/model", 40, 2e-6
        results.train(start.parent, "recipe=reviews_sft")
    for seed in options.seeds:
        settings = f"model.path={start}", f"train.steps={steps}", f"optimizer.lr={rate}", f"seed={seed}"
        runs.append(results.train(folder := options.folder / f"{name}-{seed}", *SETTINGS, *settings))
        logged = results.curve(runs[-1], "critic/explained_variance")[1]
        results.show("logged", {"explained variance in the last 20 steps": statistics.fmean(logged[-20:])})
        sampler = Sampler(folder / "model", start)
        held_out = sampler.sample("test", HELD_OUT_SAMPLES * len(review_openings()["test"]))
        figures = {
            "reward": statistics.fmean(each.reward for each in held_out),
            "explained variance": explained(held_out, Critic(start).load(folder / f"checkpoints/step-{steps}")),
            "by position": explained_by(held_out, lambda _, position: position),
            "by opening": explained_by(held_out, lambda sample, _: hash(tuple(sample.prompt))),
            "ceiling": sampler.ceiling(held_out),
        }
        if options.free_text:
            seen = sampler.sample("train", count := steps * RESPONSES_PER_STEP)
            figures["plain regression"] = explained(held_out, Critic(start).fit(random.Random(0).sample(seen, count)))
        results.show("plain transformers", figures)
    titles = {"Explained variance, before each step": "critic/explained_variance", "Reward": "reward"}
    panels = {title: {"": [results.curve(lines, metric) for lines in runs]} for title, metric in titles.items()}
    results.draw(options.folder / f"{name}.svg", panels)


if __name__ == "__main__":
    main()
