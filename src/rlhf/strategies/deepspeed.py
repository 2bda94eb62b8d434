"""The settings of DeepSpeed, which can be checked without importing it. The strategy itself is in `zero.py`."""

import os
from typing import Literal, Self

from pydantic import model_validator

from rlhf.errors import UserError, require
from rlhf.protocols import Ranks, Strategy
from rlhf.strategies.base import Footprint
from rlhf.strategies.distributed import DistributedSettings
from rlhf.strategies.optimizer import OptimizerSettings


class DeepSpeedSettings(DistributedSettings):
    """The settings of `strategy=deepspeed`."""

    name = "deepspeed"

    stage: Literal[1, 2, 3]
    offload_optimizer: bool
    offload_parameters: bool

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.offload_parameters and self.stage < 3:
            raise UserError("strategy.offload_parameters needs strategy.stage=3.")
        if self.precision == "fp16":
            raise UserError("strategy.precision=fp16 doesn't work with DeepSpeed here. Choose strategy=fsdp or ddp.")
        require("deepspeed", "deepspeed", "strategy=deepspeed")
        return self

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    def footprint(self, processes: int, compute_bytes: int, can_offload: bool) -> Footprint:
        """Returns a parameter's memory.

        Below stage 3 the optimizer also holds a copy of its share of the weights. For any optimizer but AdamW, a copy
        of the gradient is kept.
        """
        optimized = 0 if self.offload_optimizer and can_offload else 4 / processes
        sharded = 0 if self.offload_parameters and can_offload else 4 / processes
        if self.stage == 3:
            return Footprint(sharded, optimized, 2 * optimized, sharded, sharded, gathered=4, optimizer_extra=optimized)
        return Footprint(
            4, optimized if self.stage == 2 else 4, 3 * optimized, 4, sharded, optimizer_extra=2 * optimized
        )

    def build(self, ranks: Ranks, optimizer: OptimizerSettings) -> Strategy:
        os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)  # read as DeepSpeed is imported
        os.environ.setdefault("LOCAL_RANK", "0")
        from rlhf.strategies.zero import ZeroStrategy

        return ZeroStrategy(
            self,
            ranks,
            optimizer,
            stage=self.stage,
            offload_optimizer=self.offload_optimizer,
            offload_parameters=self.offload_parameters,
        )
