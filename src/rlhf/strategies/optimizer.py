"""The optimizer's settings: AdamW, gradient clipping and the learning-rate schedule."""

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from rlhf.settings import Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]

MOMENTS = ("exp_avg", "exp_avg_sq")


def initial_state(weight: Tensor) -> dict[str, Tensor]:
    """Returns the state that fused AdamW would make for a weight at its first step."""
    return {"step": torch.zeros((), device=weight.device), **{moment: torch.zeros_like(weight) for moment in MOMENTS}}


class OptimizerSettings(Settings):
    """The `optimizer` settings."""

    lr: NonNegativeFloat
    schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: NonNegativeInt
    betas: tuple[_Beta, _Beta]
    eps: PositiveFloat
    weight_decay: NonNegativeFloat
    max_grad_norm: PositiveFloat | None

    def build(self, model: nn.Module) -> torch.optim.AdamW:
        """Returns AdamW for the trained weights, with weight decay on matrices but not on biases or norms."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        # ZeRO-3 has emptied its weights by now, and keeps their shapes beside them.
        matrices = {weight for weight in trained if len(getattr(weight, "ds_shape", weight.shape)) > 1}
        groups = [
            {"params": [weight for weight in trained if weight in matrices], "weight_decay": self.weight_decay},
            {"params": [weight for weight in trained if weight not in matrices], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.lr, betas=self.betas, eps=self.eps, fused=True)

    def rate(self, update: int, steps: int, updates_per_step: int) -> float:
        """Returns the learning rate of an update, counted from 0. Neither the first nor the last gets a rate of 0."""
        warmup, total = self.warmup_steps * updates_per_step, steps * updates_per_step
        if update < warmup:
            return self.lr * (update + 1) / warmup
        elapsed = (update - warmup) / (total - warmup)
        shares = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
        return self.lr * shares[self.schedule]
