"""Adds to a step's branches what the objective will need."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from rlhf.models.packing import select
from rlhf.models.passes import Passes, tokens_in
from rlhf.protocols import Progress, Scorer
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
    passes: Passes
    progress: Progress

    @torch.no_grad()
    def __call__(self, groups: Sequence[Group]) -> Metrics:
        branches = branches_of(groups)
        places = {branch: place for place, branch in enumerate(branches)}
        passes = self.passes.plan(select(groups, self.computed(branches)))
        found: list[tuple[int, list[float]]] = []
        with self.progress.phase(f"{self.name}_logprobs", tokens_in(passes)) as advance:
            for one, batch in self.passes.batches(passes, advance):
                logprobs = self.model(batch, self.temperature).logprobs.cpu()
                if one.is_reported:
                    members = branches_of(one.groups)
                    parts = logprobs.split([len(branch.token_ids) for branch in members])
                    found += [(places[branch], part.tolist()) for branch, part in zip(members, parts, strict=True)]
            for place, values in itertools.chain(*self.passes.ranks.gather(lambda: found)):
                branches[place].per_token[f"{self.name}_logprobs"] = torch.tensor(values)
        return {}
