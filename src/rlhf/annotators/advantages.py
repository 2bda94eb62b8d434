"""Turns a step's rewards into an advantage for every token."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf.objectives.advantages import AdvantageEstimator, gae, is_constant, whitened
from rlhf.objectives.kl import KLTerm
from rlhf.protocols import Ranks
from rlhf.shares import gather_all, moments
from rlhf.types import Branch, Group, Metrics, branches_of

log = logging.getLogger(__name__)

_CONSTANT_STEPS_BEFORE_WARNING = 10


@dataclass(frozen=True)
class Advantages:
    """Compares each response's reward with its group's, and spreads the result over the response's tokens.

    The reward is paid on the last token, and with `kl` each token also pays for its own KL. `gae_lambda` is None
    without a critic. A response without a reward gets 0 throughout, and teaches no critic.
    """

    estimator: AdvantageEstimator
    gamma: float
    gae_lambda: float | None
    whiten: bool
    kl: KLTerm | None
    ranks: Ranks

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        branches = branches_of(groups)
        scored = [branch for branch in branches if branch.reward is not None]
        metrics: Metrics = {}
        if self.kl:
            metrics["kl"] = moments(self.ranks, list(map(self._kl_of, branches))).mean
        by_group = self.ranks.each(lambda: [self._of_group(group.branches) for group in groups])  # a user's may raise
        advantages = {branch: found for each in by_group for branch, found in each.items()}
        if self.gae_lambda is not None:
            for branch in branches:
                branch.per_token["returns"] = advantages[branch].float() + branch.per_token["old_values"]
                branch.per_token["is_scored"] = torch.full((len(branch.targets),), branch.reward is not None)
            metrics["critic/explained_variance"] = self._explained_variance(scored)
        if self.whiten:
            whole_step = moments(self.ranks, [advantages[branch] for branch in scored])
            advantages |= {branch: whitened(advantages[branch], whole_step) for branch in scored}
        for branch, advantage in advantages.items():
            branch.per_token["advantages"] = advantage.float()
            branch.record["advantage"] = float(advantage[0])
        return metrics

    def _kl_of(self, branch: Branch) -> Tensor:
        if self.kl is None:
            return torch.zeros(len(branch.targets), dtype=torch.float64)
        return self.kl.estimate(branch.per_token["old_logprobs"], branch.per_token["reference_logprobs"]).double()

    def _of_group(self, branches: list[Branch]) -> dict[Branch, Tensor]:
        costs = {branch: self._kl_of(branch) * (self.kl.coef() if self.kl else 0) for branch in branches}
        rewards = [branch.reward for branch in branches]
        if self.estimator.includes_kl:
            rewards = [None if b.reward is None else b.reward - float(costs[b].sum()) for b in branches]
            costs = {branch: torch.zeros_like(costs[branch]) for branch in branches}
        scores = zip(branches, self.estimator.function(rewards, branches), strict=True)
        return {branch: self._of_tokens(branch, score, costs[branch]) for branch, score in scores}

    def _of_tokens(self, branch: Branch, score: float, costs: Tensor) -> Tensor:
        """Pays a response's score on its tokens, and returns the advantage of each."""
        if branch.reward is None:
            return torch.zeros_like(costs)
        paid = torch.zeros_like(costs) - costs
        if not self.estimator.compares_responses:  # a group compares totals, so nothing can be paid early
            for position, part in branch.early_rewards.items():
                paid[position] += part
                score -= part
        paid[-1] += score
        if self.gae_lambda is None:
            return gae(paid, torch.zeros_like(paid), self.gamma, 1.0)
        return gae(paid, branch.per_token["old_values"].double(), self.gamma, self.gae_lambda)

    def _explained_variance(self, branches: Sequence[Branch]) -> float | None:
        returns = [branch.per_token["returns"].double() for branch in branches]
        errors = [each - branch.per_token["old_values"] for each, branch in zip(returns, branches, strict=True)]
        variance = moments(self.ranks, returns).variance
        return 1 - moments(self.ranks, errors).variance / variance if variance else None


@dataclass(frozen=True)
class TeacherAdvantages:
    """Adds to each token's advantage `coef` times the teacher's log-prob less the student's."""

    coef: float

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        for branch in branches_of(groups):
            branch.per_token["advantages"] = branch.per_token["advantages"] - self.coef * _above_teacher(branch)
            branch.record["advantage"] = float(branch.per_token["advantages"][0])
        return {}


@dataclass(frozen=True)
class TeacherKL:
    """Estimates the KL a token from the student to its teacher, on the student's own samples."""

    ranks: Ranks

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        return {"teacher_kl": moments(self.ranks, [_above_teacher(each).double() for each in branches_of(groups)]).mean}


def _above_teacher(branch: Branch) -> Tensor:
    return branch.per_token["old_logprobs"] - branch.per_token["teacher_logprobs"]


class ConstantGroups:
    """Measures the share of groups whose rewards are all equal, and warns when many steps in a row have no others."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._steps = 0

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        constant = gather_all(self._ranks, [is_constant([b.reward for b in group.branches]) for group in groups])
        if not constant:  # every episode has failed
            return {"constant_groups": None}
        self._steps = self._steps + 1 if all(constant) else 0
        if self._steps == _CONSTANT_STEPS_BEFORE_WARNING:
            log.warning("For %d steps every group's rewards were equal. %s", self._steps, self._likely_cause(groups))
        return {"constant_groups": sum(constant) / len(constant)}

    def _likely_cause(self, groups: Sequence[Group]) -> str:
        branches = branches_of(groups)
        repeats = [np.array_equal(b.token_ids, group.branches[0].token_ids) for group in groups for b in group.branches]
        if all(gather_all(self._ranks, repeats)):
            return "So are its responses: raise generator.temperature, or loosen top_k and top_p."
        if not (rewards := set(gather_all(self._ranks, [branch.reward for branch in branches])) - {None}):
            return "No response gets a reward: see why the reward gives None."
        if not any(gather_all(self._ranks, [branch.record["finished"] for branch in branches])):
            return "Every response is cut off: raise generator.max_new_tokens, or check generator.eos_token_ids."
        if len(rewards) == 1:
            return (
                f"Every response earns {rewards.pop():g}: the task is too easy or too hard, or the reward doesn't "
                "find the answers. samples.jsonl shows them."
            )
        return (
            "Each prompt always earns the same: raise algorithm.group_size, or choose prompts of middling difficulty."
        )
