"""Adds a model's outputs to a step's branches, such as a reference's log-probs or a critic's values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rlhf.models.packing import select
from rlhf.protocols import ModelRunner, Progress
from rlhf.types import Branch, Group, Metrics, branches_of


@dataclass(frozen=True)
class ModelOutputs:
    """Runs a model on the branches that `chosen` picks, and stores its outputs in their `per_token`.

    `stored` maps each key of `per_token` to a field of `TokenScores`. The first key also names the progress bar.
    """

    model: ModelRunner
    stored: Mapping[str, str]
    progress: Progress
    temperature: float = 1.0
    chosen: Callable[[Sequence[Branch]], list[Branch]] = list

    def __call__(self, groups: Sequence[Group]) -> Metrics:
        selected = select(groups, self.chosen(branches_of(groups)))
        with self.progress.phase(next(iter(self.stored)), 1) as advance:
            outputs = self.model.outputs(selected, self.temperature, list(self.stored.values()), advance)
        for branch, tensors in zip(branches_of(selected), outputs, strict=True):
            branch.per_token.update(zip(self.stored, tensors, strict=True))
        return {}
