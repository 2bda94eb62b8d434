"""Adds to a step's branches what the objective will need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from rlhf.models.packing import pack, row_length, select
from rlhf.protocols import MicroBatches, Progress, Scorer
from rlhf.types import Branch, Group, Metrics, branches_of


@dataclass(frozen=True)
class GroupAdvantages:
    estimate: Callable[[Sequence[float | None]], list[float]]

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        constant = 0
        for group in groups:
            advantages = self.estimate([branch.reward for branch in group.branches])
            constant += not any(advantages)
            for branch, advantage in zip(group.branches, advantages, strict=True):
                branch.per_token["advantages"] = torch.full((len(branch.token_ids),), advantage)
                branch.record["advantage"] = advantage
        return {"constant_groups": constant / len(groups)}


@dataclass(frozen=True)
class Logprobs:
    """Stores a model's log-probs as `<name>_logprobs`, for the branches that the update will compute."""

    name: str
    model: Scorer
    temperature: float
    computed: Callable[[Sequence[Branch]], list[Branch]]
    micro_batches: MicroBatches
    progress: Progress

    @torch.no_grad()
    def __call__(self, groups: Sequence[Group]) -> Metrics:
        rows = self.micro_batches(select(groups, self.computed(branches_of(groups))))
        with self.progress.phase(f"{self.name}_logprobs", sum(map(row_length, rows))) as advance:
            for row in rows:
                branches = branches_of(row)
                logprobs = self.model(pack(row, self.model.device), self.temperature).logprobs.cpu()
                for branch, part in zip(branches, logprobs.split([len(b.token_ids) for b in branches]), strict=True):
                    branch.per_token[f"{self.name}_logprobs"] = part
                advance(row_length(row))
        return {}
