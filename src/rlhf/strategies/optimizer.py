"""The optimizer's settings: its kind, gradient clipping and the learning-rate schedule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, field_validator, model_validator
from torch import Tensor, nn

from rlhf.errors import UserError, did_you_mean, require
from rlhf.settings import Settings
from rlhf.strategies.muon import StackedMuon
from rlhf.user_code.loading import load_callable

_Beta = Annotated[float, Field(ge=0, lt=1)]

MOMENTS = ("exp_avg", "exp_avg_sq")
_BUILT_IN = ("adamw", "muon", "adamw_8bit")
_ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}

# What a weight is to an optimizer. Only matrices decay, and Muon takes only those in the model's layers.
WeightKind = Literal["vector", "matrix", "layer matrix"]
OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def initial_state(weight: Tensor) -> dict[str, Tensor]:
    """Returns the state that fused AdamW would make for a weight at its first step."""
    return {"step": torch.zeros((), device=weight.device), **{moment: torch.zeros_like(weight) for moment in MOMENTS}}


def whole_shape(weight: Tensor) -> torch.Size:
    """Returns a weight's shape, which ZeRO-3 keeps beside the weight once it has emptied it."""
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


class OptimizerSettings(Settings):
    """The `optimizer` settings."""

    kind: str = "adamw"
    kwargs: dict[str, Any] = Field(default_factory=dict)
    lr: NonNegativeFloat
    schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: NonNegativeInt
    betas: tuple[_Beta, _Beta]
    eps: PositiveFloat
    weight_decay: NonNegativeFloat
    max_grad_norm: PositiveFloat | None

    @field_validator("kind")
    @classmethod
    def _is_a_name_or_a_path(cls, kind: str) -> str:
        if kind.lower() in _BUILT_IN:
            return kind.lower()
        if kind in ("torch.optim.Muon", "torch.optim:Muon"):
            raise UserError(
                "optimizer.kind: torch's Muon takes only matrices. Choose muon, which adds AdamW for the rest."
            )
        if "." not in kind and ":" not in kind:
            raise UserError(
                f"optimizer.kind: there is no optimizer {kind}.{did_you_mean(kind, _BUILT_IN)} Choose "
                f"{', '.join(_BUILT_IN)}, or give a class as torch.optim.SGD or file.py:Name."
            )
        return kind

    @model_validator(mode="after")
    def _all_is_used(self) -> Self:
        if self.kind == "adamw" and self.kwargs:
            raise UserError("optimizer.kwargs would go unused. To pass them, set optimizer.kind=torch.optim.AdamW.")
        if self.kind == "adamw_8bit":
            require("bitsandbytes", "bitsandbytes", "optimizer.kind=adamw_8bit")
        own = {"lr", "weight_decay", *(_ADAM_DEFAULTS if self.kind == "adamw_8bit" else ())}
        if twice := sorted(own & self.kwargs.keys()):
            raise UserError(f"optimizer.kwargs.{twice[0]} has a key of its own. Set optimizer.{twice[0]}.")
        for name, default in _ADAM_DEFAULTS.items():
            if self.kind not in _BUILT_IN and getattr(self, name) != default:
                raise UserError(f"optimizer.{name} isn't passed to {self.kind}. Set optimizer.kwargs.{name}.")
        return self

    @property
    def updates_shards(self) -> bool:
        """Whether each rank may update its own part of a weight. Only AdamW is known to treat each number alone."""
        return self.kind == "adamw"

    def adamw(self, model: nn.Module) -> torch.optim.AdamW:
        """Returns AdamW for the trained weights, with weight decay on matrices but not on biases or norms."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in trained if len(whole_shape(w)) > 1], "weight_decay": self.weight_decay},
            {"params": [w for w in trained if len(whole_shape(w)) <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=self.lr, betas=self.betas, eps=self.eps, fused=True)

    def factory(self, weight_kind: WeightKind) -> OptimizerFactory:
        """Returns what makes the optimizer for one weight of this kind."""
        decay: dict[str, Any] = {"weight_decay": 0.0 if weight_kind == "vector" else self.weight_decay}
        adam: dict[str, Any] = {"lr": self.lr, "betas": self.betas, "eps": self.eps, **decay}
        if self.kind == "muon" and weight_kind == "layer matrix":
            return partial(StackedMuon, lr=self.lr, **decay, **self.kwargs)
        if self.kind in ("adamw", "muon"):
            return partial(torch.optim.AdamW, **adam, fused=True)
        if self.kind == "adamw_8bit":
            return partial(load_callable("optimizer.kind", "bitsandbytes.optim:AdamW8bit"), **adam, **self.kwargs)
        path = self.kind if ":" in self.kind or self.kind.endswith(".py") else ":".join(self.kind.rsplit(".", 1))
        return partial(self._make_users, load_callable("optimizer.kind", path, "class"), decay["weight_decay"])

    def _make_users(self, make: Callable[..., Any], decay: float, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
        """Makes a user's optimizer. Its class needs no `weight_decay` argument unless there is to be any decay."""
        options = {"weight_decay": decay} if self.weight_decay else {}
        optimizer: torch.optim.Optimizer = make(weights, lr=self.lr, **options, **self.kwargs)
        for group in optimizer.param_groups:
            if not decay and "weight_decay" in group:  # the class's own default may be another
                group["weight_decay"] = 0.0
        return optimizer

    def rate(self, update: int, steps: int, updates_per_step: int) -> float:
        """Returns the learning rate of an update, counted from 0. Neither the first nor the last gets a rate of 0."""
        warmup, total = self.warmup_steps * updates_per_step, steps * updates_per_step
        if update < warmup:
            return self.lr * (update + 1) / warmup
        elapsed = (update - warmup) / (total - warmup)
        shares = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
        return self.lr * shares[self.schedule]
