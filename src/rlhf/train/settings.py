"""The `train` keys."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from rlhf.models.passes import GPU_PASS_TOKENS, Passes
from rlhf.protocols import Ranks
from rlhf.settings import Settings


class TrainSettings(Settings):
    steps: PositiveInt | None
    epochs: PositiveInt
    batch_size: PositiveInt
    micro_batch_tokens: PositiveInt | Literal["auto"]
    eval_every: PositiveInt | None
    sample_groups: NonNegativeInt

    def passes(self, ranks: Ranks, context_parallel: int) -> Passes:
        if self.micro_batch_tokens != "auto":
            return Passes(ranks, context_parallel, self.micro_batch_tokens)
        if ranks.device.type == "cpu":
            return Passes(ranks, context_parallel, 3072 * context_parallel, fill_tokens=768 * context_parallel)
        return Passes(ranks, context_parallel, GPU_PASS_TOKENS * context_parallel)
