"""The `train` keys."""

from functools import partial
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt

from rlhf.models.packing import micro_batches
from rlhf.protocols import MicroBatches
from rlhf.settings import Settings


class TrainSettings(Settings):
    steps: PositiveInt | None
    epochs: PositiveInt
    batch_size: PositiveInt
    micro_batch_tokens: PositiveInt | Literal["auto"]
    eval_every: PositiveInt | None
    sample_groups: NonNegativeInt

    def micro_batches(self, device: torch.device) -> MicroBatches:
        if self.micro_batch_tokens != "auto":
            return partial(micro_batches, max_tokens=self.micro_batch_tokens)
        if device.type == "cpu":
            return partial(micro_batches, max_tokens=1536, fill_tokens=768)
        return partial(micro_batches, max_tokens=8192)
