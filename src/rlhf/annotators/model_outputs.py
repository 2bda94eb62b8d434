"""Adds a model's outputs to a step's branches."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from rlhf.models.micro_batches import MicroBatchPlanner, tokens_in
from rlhf.models.packing import select
from rlhf.objectives.reductions import by_response
from rlhf.protocols import ParallelModel, Progress
from rlhf.types import Branch, Group, Metrics, branches_of


@dataclass(frozen=True)
class ModelOutputs:
    """Stores each of `outputs` under its key, for the branches that `chosen` picks. The first key names the phase."""

    model: ParallelModel
    outputs: Mapping[str, str]
    temperature: float
    chosen: Callable[[Sequence[Branch]], list[Branch]]
    passes: MicroBatchPlanner
    progress: Progress

    @torch.no_grad()
    def __call__(self, groups: Sequence[Group]) -> Metrics:
        branches = branches_of(groups)
        places = {branch: place for place, branch in enumerate(branches)}
        passes = self.passes.plan(select(groups, self.chosen(branches)))
        found: list[tuple[int, str, list[float]]] = []
        with self.progress.phase(next(iter(self.outputs)), tokens_in(passes)) as advance:
            for one, batch in self.passes.batches(passes, advance):
                scores = self.model(batch, self.temperature)
                for key, output in self.outputs.items() if one.is_reported else ():
                    parts = zip(branches_of(one.groups), by_response(getattr(scores, output).cpu(), batch), strict=True)
                    found += [(places[branch], key, part.tolist()) for branch, part in parts]
            for place, key, values in itertools.chain(*self.passes.ranks.gather(lambda: found)):
                branches[place].per_token[key] = torch.tensor(values)
        return {}
