"""The `train` keys, which say how long a run is and how large its steps are."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from rlhf.models.micro_batches import MicroBatchPlanner, pass_limits
from rlhf.protocols import Ranks
from rlhf.settings import Settings
from rlhf.train.best_step import EarlyStopping


class TrainSettings(Settings):
    steps: PositiveInt | None
    epochs: PositiveInt
    batch_size: PositiveInt
    micro_batch_tokens: PositiveInt | Literal["auto"]
    eval_every: PositiveInt | None
    sample_groups: NonNegativeInt
    early_stopping: EarlyStopping = EarlyStopping()

    def length(self, steps_per_epoch: int) -> int:
        """Returns the number of steps in the run."""
        return self.steps or self.epochs * steps_per_epoch

    def planner(self, ranks: Ranks, context_parallel: int) -> MicroBatchPlanner:
        return MicroBatchPlanner(
            ranks, context_parallel, *pass_limits(self.micro_batch_tokens, ranks.device, context_parallel)
        )
