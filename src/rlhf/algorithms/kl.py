"""The `algorithm.kl` keys, and the controllers that move the KL term's weight after each step."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from rlhf.errors import UserError
from rlhf.objectives.kl import ESTIMATORS
from rlhf.protocols import Ranks
from rlhf.settings import NameIn, Settings
from rlhf.shares import locate
from rlhf.strategies.optimizer import initial_state
from rlhf.types import Group, Metrics, branches_of

_LARGEST_ERROR = 0.2  # of the adaptive controller, as a share of the target


class KLSettings(Settings):
    """Says how far the policy may move from the reference, and how that distance is estimated."""

    coef: NonNegativeFloat
    estimator: Annotated[str, NameIn(ESTIMATORS)] = "k3"
    placement: Literal["loss", "reward"] = "loss"
    controller: Literal["fixed", "adaptive", "pid", "ball"] = "fixed"
    target: PositiveFloat | None = None
    horizon: PositiveInt = 10000
    lr: PositiveFloat = 1e-3

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if self.controller == "fixed" and self.target is not None:
            raise UserError("algorithm.kl.target would go unused. Set algorithm.kl.controller=adaptive, or drop it.")
        if self.controller != "fixed" and not (self.coef and self.target):
            raise UserError(
                f"algorithm.kl.controller={self.controller} needs algorithm.kl.target, and algorithm.kl.coef above 0 "
                "to start from."
            )
        return self


class KLController:
    """A callback that moves the KL coefficient towards `target`. `adaptive` follows arXiv:1909.08593.

    `pid` and `ball` treat the coefficient as a Lagrange multiplier that Adam learns, and `ball` keeps it from going
    below 0.
    """

    def __init__(self, settings: KLSettings, ranks: Ranks) -> None:
        self._ranks = ranks
        self._settings = settings
        self._coef = torch.tensor(settings.coef)
        self._adam = torch.optim.Adam([self._coef], lr=settings.lr)
        self._adam.state[self._coef] = initial_state(self._coef)

    def coef(self) -> float:
        return float(self._coef)

    def on_step_end(self, groups: Sequence[Group], metrics: Metrics) -> Metrics:
        settings, used, kl = self._settings, self.coef(), metrics.get("kl")
        assert settings.target is not None
        _, responses = locate(self._ranks, len(branches_of(groups)))
        share = responses / settings.horizon
        if kl is not None and math.isfinite(kl):
            if settings.controller == "adaptive":
                error = min(max(kl / settings.target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
                self._coef *= 1 + error * share
            else:
                self._coef.grad = torch.tensor((settings.target - kl) * share)
                self._adam.step()
            if settings.controller != "pid":
                self._coef.clamp_(min=0)
        return {"kl_coef": used}

    def state(self) -> dict[str, Tensor]:
        return {"coef": self._coef, **self._adam.state[self._coef]}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Does nothing, since `state` gave the live tensors and the checkpoint was read straight into them."""
