"""Lays linear layers' weights out for oneDNN once a rollout. With a few rows, doing so in each product dominates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from rlhf.models.language_model import LanguageModel

_TYPICAL_ROWS = 32


@contextmanager
def prepacked_weights(model: LanguageModel) -> Iterator[None]:
    """For fp32 on an x86 CPU. The copy takes the room that the gradient needs later."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    applies = is_x86 and model.network.device.type == "cpu" and model.compute_dtype == torch.float32
    linears = [module for module in model.modules() if applies and type(module) is nn.Linear]
    try:
        for linear in linears:
            weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_ROWS)
            linear.forward = partial(_linear, weight=weight, bias=linear.bias)  # type: ignore[method-assign]
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return product
