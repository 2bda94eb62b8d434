"""torch's Muon, for a weight that may also be a stack of matrices, as a mixture's experts are."""

from typing import Any

import torch
from torch import nn


class StackedMuon(torch.optim.Optimizer):
    """Has `torch.optim.Muon`, which takes only matrices, update each matrix of a stack on its own.

    By default an update is scaled to the size of AdamW's (arXiv:2502.16982), so that one learning rate serves both.
    """

    def __init__(self, weights: list[nn.Parameter], lr: float, **options: Any) -> None:
        super().__init__(weights, {"lr": lr})
        self._options: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"} | options

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            stacks = (weight.detach(), weight.grad, state["momentum_buffer"])
            matrices, gradients, buffers = (each.view(-1, *weight.shape[-2:]).unbind() for each in stacks)
            muon = torch.optim.Muon(matrices, lr=group["lr"], **self._options)
            for matrix, gradient, buffer in zip(matrices, gradients, buffers, strict=True):
                matrix.grad, muon.state[matrix]["momentum_buffer"] = gradient, buffer
            muon.step()
