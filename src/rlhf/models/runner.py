"""Runs a model in the trainer's own processes over a step's groups, without gradients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlhf.models.micro_batches import MicroBatchPlanner
from rlhf.models.recovery import Passes
from rlhf.protocols import ParallelModel, ProgressCallback
from rlhf.types import Group


@dataclass(frozen=True)
class LocalRunner:
    """A `ModelRunner` for a model that is spread over these ranks. Outputs for lent branches go back to their owner."""

    model: ParallelModel
    planner: MicroBatchPlanner

    @torch.no_grad()
    def outputs(
        self, groups: Sequence[Group], temperature: float, names: Sequence[str], advance: ProgressCallback
    ) -> list[list[Tensor]]:
        by_owner: dict[int, dict[int, NDArray[np.float32]]] = defaultdict(dict)
        passes = Passes(self.planner, [self.model])

        def compute() -> None:
            for micro_batch, batch in passes.batches(self.planner.plan(groups), advance):
                scores = self.model(batch, temperature)
                if micro_batch.is_reported:
                    table = torch.stack([getattr(scores, name).float() for name in names]).cpu()
                    for origin, part in zip(micro_batch.origins, table.split(batch.response_lengths, 1), strict=True):
                        by_owner[origin.rank][origin.position] = part.numpy()

        passes.retrying(compute, undo=by_owner.clear)
        received = self.planner.ranks.exchange(by_owner).values()
        own = {position: part for parts in received for position, part in parts.items()}
        return [list(torch.tensor(own[position])) for position in range(len(own))]
