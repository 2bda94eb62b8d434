"""Every online algorithm as one plain loop, a response at a time, with none of rlhf's losses, advantages or updates."""

import copy
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlhf.seeds import derive_seed
from support import oracle

LR, EPS, LONGEST = 0.01, 1e-3, 6
KL = {
    "k1": lambda d: d,
    "k2": lambda d: d * d / 2,
    "k3": lambda d: torch.exp(-d) - 1 + d,
    "k3_offpolicy": lambda d: 1 - torch.exp(-d),
}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def flat(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def trained(sample, per_token):
    return per_token[torch.tensor(sample.get("completion_mask", [1] * len(per_token))).bool()]


@dataclass
class Oracle:
    advantage: str = "standardised"
    gamma: float = 1
    whiten: bool = False
    loss: str = "ppo"
    low: float = 0.2
    high: float = 0.2
    dual_clip: float | None = None
    entropy_coef: float = 0
    reduction: str = "tokens"
    epochs: int = 1
    mini_batches: int = 1
    max_update_kl: float = float("inf")
    beta: float = 0
    estimator: str = "k3"
    kl_in_reward: bool = False
    adaptive: tuple | None = None  # target and horizon
    critic: str | None = None  # "shared" or "separate"
    gae_lambda: float = 1
    warmup_steps: int = 0
    ema_decay: float | None = None
    correction: tuple | None = None  # its name and range
    early: Callable = lambda sample: {}  # the parts of its reward that earlier tokens get

    def check(self, run, start, critic=None):
        """Trains on the run's own samples. `critic` is a body and a head to start from."""
        self.policy, self.reference = load(start), load(start)
        self.body, self.head = critic or (load(start).base_model, None)
        if self.head is None:
            self.head = torch.nn.Linear(self.policy.config.hidden_size, 1)
            for weight in self.head.parameters():
                torch.nn.init.zeros_(weight)
        weights = {"": [*self.policy.parameters()]}
        if self.critic == "shared":
            self.body = self.policy.base_model
            weights[""] += self.head.parameters()
        elif self.critic:
            weights["critic/"] = [*self.body.parameters(), *self.head.parameters()]
        self.adams = {name: torch.optim.AdamW(each, lr=LR, eps=EPS, weight_decay=0) for name, each in weights.items()}
        average = first = flat(self.policy)
        self.versions = []
        for line in run.steps():
            self.versions.append(copy.deepcopy(self.policy))
            samples = [sample for sample in run.samples() if sample["step"] == line["step"]]
            groups = [list(group) for _, group in itertools.groupby(samples, lambda sample: sample["group"])]
            expected = self.annotate(groups) | self.update(groups, line["step"])
            if self.adaptive:
                expected["kl_coef"], (target, horizon) = self.beta, self.adaptive
                self.beta *= 1 + max(-0.2, min(0.2, expected["kl"] / target - 1)) * len(samples) / horizon
            assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
            average = torch.lerp(flat(self.policy), average, self.ema_decay or 0)
        assert oracle.relative_error(flat(load(run.path / "model")) - first, flat(self.policy) - first) < 1e-3
        if self.ema_decay:
            assert oracle.relative_error(flat(load(run.path / "model/ema")) - first, average - first) < 1e-3

    def values(self, sample):
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        states = self.body(input_ids=ids).last_hidden_state[0, len(sample["prompt_ids"]) - 1 : -1]
        return trained(sample, self.head(states)[:, 0])

    @torch.no_grad()
    def annotate(self, groups):
        samples, metrics = list(itertools.chain(*groups)), {}
        for s in samples:
            s["old"], s["ref"] = (
                trained(s, oracle.logprobs(m, s["prompt_ids"], s["completion_ids"]))
                for m in (self.policy, self.reference)
            )
            s["w"] = self.importance(s) if self.correction else 1
            s["kl"] = KL[self.estimator](s["old"] - s["ref"])
            s["V"] = self.values(s) if self.critic else torch.zeros_like(s["old"])
            s["cost"] = self.beta * s["kl"] * self.kl_in_reward
        if self.kl_in_reward and self.beta:
            metrics["kl"] = torch.cat([s["kl"] for s in samples]).mean().item()
        for group in groups:
            for s, score in zip(group, self.scores(group), strict=True):
                rewards = torch.zeros_like(s["cost"]) if self.advantage == "leave_one_out" else -s["cost"]
                rewards[-1] += score - sum(self.early(s).values())
                for place, part in self.early(s).items():
                    rewards[place] += part
                errors = rewards + self.gamma * torch.cat([s["V"][1:], torch.zeros(1)]) - s["V"]
                decays = (self.gamma * self.gae_lambda) ** torch.arange(len(errors))
                s["A"] = torch.stack([(errors[t:] * decays[: len(errors) - t]).sum() for t in range(len(errors))])
                s["R"] = s["A"] + s["V"]
        everything, returns = (torch.cat([s[name] for s in samples]) for name in "AR")
        if self.critic:
            metrics["critic/explained_variance"] = (1 - everything.var() / returns.var()).item()
        for s in samples:
            if self.whiten:
                s["A"] = (s["A"] - everything.mean()) / (everything.var() + 1e-8).sqrt()
            assert s["advantage"] == pytest.approx(s["A"][0].item(), rel=1e-3, abs=1e-4)
        return metrics

    def importance(self, s):
        name, low, high = self.correction
        ratio = (s["old"] - oracle.logprobs(self.versions[s["version"]], s["prompt_ids"], s["completion_ids"])).exp()
        if name == "truncate":
            return ratio.clamp(low, high)
        judged = ratio.prod() ** (1 / len(ratio)) if name == "mask_response" else ratio
        return ratio * ((low <= judged) & (judged <= high))

    def scores(self, group):
        rewards = torch.tensor([s["reward"] for s in group], dtype=torch.float64)
        if self.advantage == "leave_one_out":
            rewards -= torch.stack([s["cost"].sum() for s in group])
            return rewards - (rewards.sum() - rewards) / (len(group) - 1)
        if self.advantage == "standardised":
            return (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        return rewards - rewards.mean() if self.advantage == "centred" else rewards

    def update(self, groups, step):
        logged, metrics = {}, {}
        for epoch in range(self.epochs):
            order = random.Random(derive_seed(0, "mini-batches", step - 1, epoch)).sample(groups, len(groups))
            samples, drifts = list(itertools.chain(*order)), []
            for low, high in itertools.pairwise(
                len(samples) * n // self.mini_batches for n in range(self.mini_batches + 1)
            ):
                for name, adam in self.adams.items():
                    if low < high and (name or step > self.warmup_steps):
                        results = self.losses(samples[low:high], name)
                        drifts += [results.pop("drift").item()] if "drift" in results else []
                        adam.zero_grad()
                        results["loss"].backward()
                        results["grad_norm"] = torch.nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 1)
                        adam.step()
                        for key, value in results.items():
                            logged.setdefault(name + key, []).append(value.item())
            if epoch + 1 < self.epochs and drifts and sum(drifts) / len(drifts) > self.max_update_kl:
                metrics["skipped_epochs"] = self.epochs - epoch - 1
                break
        return metrics | {name: sum(values) / len(values) for name, values in logged.items()}

    def losses(self, samples, name):
        if name:
            return {"loss": self.reduce([self.value_losses(s) for s in samples])}
        losses, kls, drifts = [], [], []
        for s in samples:
            distributions = oracle.distributions(self.policy, s["prompt_ids"], s["completion_ids"])
            current = trained(s, distributions[range(len(distributions)), s["completion_ids"]])
            entropy = trained(s, -(distributions.exp() * distributions).sum(-1))
            kls.append(KL[self.estimator](current - s["ref"]))
            drifts.append(KL["k3"](s["old"] - current))
            penalty = 0 if self.kl_in_reward else self.beta * kls[-1]
            losses.append(penalty - s["w"] * self.gains(current, s) - self.entropy_coef * entropy)
        results = {"loss": self.reduce(losses), "drift": torch.cat(drifts).mean()}
        if self.beta and not self.kl_in_reward:
            results["kl"] = torch.cat(kls).mean()
        if self.critic == "shared":
            results["critic/loss"] = self.reduce([self.value_losses(s) for s in samples])
            results["loss"] = results["loss"] + 0.2 * results["critic/loss"]
        return results

    def gains(self, current, s):
        ratio = (current - s["old"]).mean().exp() if self.loss == "gspo" else (current - s["old"]).exp()
        held = ratio.clamp(1 - self.low, 1 + self.high)
        if self.loss == "cispo":
            return held.detach() * s["A"] * current
        gains = torch.minimum(ratio * s["A"], held * s["A"])
        return (
            torch.where(s["A"] < 0, torch.maximum(gains, self.dual_clip * s["A"]), gains) if self.dual_clip else gains
        )

    def value_losses(self, s):
        values = self.values(s)
        held = s["V"] + (values - s["V"]).clamp(-0.2, 0.2)
        return torch.maximum((values - s["R"]) ** 2, (held - s["R"]) ** 2) / 2

    def reduce(self, losses):
        return {
            "tokens": torch.cat(losses).mean(),
            "responses": torch.stack([each.mean() for each in losses]).mean(),
            "sum": torch.cat(losses).sum() / len(losses),
            "constant": torch.cat(losses).sum() / (len(losses) * LONGEST),
        }[self.reduction]
