"""Turns a step's rewards into an advantage for every token."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rlhf.objectives.advantages import AdvantageEstimator, gae, is_constant, whitened
from rlhf.objectives.kl import KLTerm
from rlhf.types import Branch, Group, Metrics, branches_of

log = logging.getLogger(__name__)

_CONSTANT_STEPS_BEFORE_WARNING = 10


@dataclass(frozen=True)
class Advantages:
    """A response's reward is set against its group's and paid on its last token. Each token pays for its own KL.

    Parts of it are paid earlier only if it is set against nothing, since a group compares totals.
    `gae_lambda` is None without a critic. A response without a reward gets 0 throughout, and teaches no critic.
    """

    estimator: AdvantageEstimator
    gamma: float
    gae_lambda: float | None
    whiten: bool
    kl: KLTerm | None

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        branches = branches_of(groups)
        metrics: Metrics = {}
        costs = {branch: torch.zeros(len(branch.targets), dtype=torch.float64) for branch in branches}
        if self.kl:
            for branch in branches:
                costs[branch] += self.kl.estimate(*(branch.per_token[f"{n}_logprobs"] for n in ("old", "reference")))
            metrics["kl"] = float(torch.cat(list(costs.values())).mean())
            costs = {branch: kl * self.kl.coef() for branch, kl in costs.items()}
        advantages: dict[Branch, torch.Tensor] = {}
        for group in groups:
            advantages |= self._of_group(group.branches, costs)
        scored = [branch for branch in branches if branch.reward is not None]
        if self.gae_lambda is not None:
            for branch in branches:
                branch.per_token["returns"] = advantages[branch].float() + branch.per_token["old_values"]
                branch.per_token["is_scored"] = torch.full((len(branch.targets),), branch.reward is not None)
            metrics["critic/explained_variance"] = _explained_variance(scored)
        if self.whiten and scored:
            whole = whitened(torch.cat([advantages[branch] for branch in scored]))
            advantages |= zip(scored, whole.split([len(branch.targets) for branch in scored]), strict=True)
        for branch, advantage in advantages.items():
            branch.per_token["advantages"] = advantage.float()
            branch.record["advantage"] = float(advantage[0])
        return metrics

    def _of_group(self, branches: list[Branch], costs: dict[Branch, torch.Tensor]) -> dict[Branch, torch.Tensor]:
        rewards = [branch.reward for branch in branches]
        if self.estimator.includes_kl:
            rewards = [None if b.reward is None else b.reward - float(costs[b].sum()) for b in branches]
            costs = {branch: torch.zeros_like(costs[branch]) for branch in branches}
        advantages = {}
        for branch, score in zip(branches, self.estimator.function(rewards), strict=True):
            paid = [0.0 - cost for cost in costs[branch].tolist()]
            for place, part in () if self.estimator.compares_responses else branch.early_rewards.items():
                paid[place] += part
                score -= part
            paid[-1] += score
            if branch.reward is None:
                found = [0.0] * len(paid)
            elif self.gae_lambda is None:
                found = gae(paid, [0.0] * len(paid), self.gamma, 1.0)
            else:
                found = gae(paid, branch.per_token["old_values"].tolist(), self.gamma, self.gae_lambda)
            advantages[branch] = torch.tensor(found, dtype=torch.float64)
        return advantages


def _explained_variance(branches: Sequence[Branch]) -> float | None:
    if not branches:
        return None
    returns, values = (torch.cat([b.per_token[name] for b in branches]).double() for name in ("returns", "old_values"))
    spread = returns.var(correction=0)
    return float(1 - (returns - values).var(correction=0) / spread) if spread else None


class ConstantGroups:
    """Measures the share of groups with equal rewards, and speaks up when step after step has no others."""

    def __init__(self) -> None:
        self._steps = 0

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        constant = sum(is_constant([branch.reward for branch in group.branches]) for group in groups)
        self._steps = self._steps + 1 if constant == len(groups) else 0
        if self._steps == _CONSTANT_STEPS_BEFORE_WARNING:
            log.warning("For %d steps every group's rewards were equal. %s", self._steps, _likely_cause(groups))
        return {"constant_groups": constant / len(groups)}


def _likely_cause(groups: Sequence[Group]) -> str:
    branches = branches_of(groups)
    rewards = {branch.reward for branch in branches} - {None}
    if all(branch.token_ids == group.branches[0].token_ids for group in groups for branch in group.branches):
        return "So are its responses: raise generator.temperature, or loosen top_k and top_p."
    if not rewards:
        return "No response gets a reward: see why the reward gives None."
    if not any(branch.record["finished"] for branch in branches):
        return "Every response is cut off: raise generator.max_new_tokens, or check generator.eos_token_ids."
    if len(rewards) == 1:
        return (
            f"Every response earns {rewards.pop():g}: the task is too easy or too hard, or the reward doesn't find "
            "the answers. samples.jsonl shows them."
        )
    return "Each prompt always earns the same: raise algorithm.group_size, or choose prompts of middling difficulty."
