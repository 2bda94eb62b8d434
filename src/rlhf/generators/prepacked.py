"""Prepares linear layers' weights once a rollout. With a few rows, doing so in each product dominates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.kernels.products import linear_fp32
from rlhf.models.language_model import LanguageModel

_TYPICAL_ROWS = 32


@contextmanager
def prepacked_weights(model: LanguageModel) -> Iterator[None]:
    """Casts them for bf16, or lays them out for oneDNN on an x86 CPU. The copy takes the room of the later gradient."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    is_cast = model.compute_dtype != torch.float32
    applies = is_cast or (is_x86 and model.network.device.type == "cpu")
    linears = [module for module in model.modules() if applies and type(module) is nn.Linear]
    try:
        for linear in linears:
            linear.forward = _cast(linear, model) if is_cast else _reordered(linear)  # type: ignore[method-assign, assignment]
        yield
    finally:
        for linear in linears:
            vars(linear).pop("forward", None)


def _cast(linear: nn.Linear, model: LanguageModel) -> Callable[[Tensor], Tensor]:
    weight = linear.weight.to(model.compute_dtype)
    if model.paths.fused_head is not None and linear is model.network.get_output_embeddings():
        # As in the trainer's fused head, logits aren't rounded.
        return lambda states: linear_fp32(states.to(weight.dtype), weight, linear.bias)
    bias = None if linear.bias is None else linear.bias.to(weight.dtype)
    return lambda states: F.linear(states, weight, bias)


def _reordered(linear: nn.Linear) -> Callable[[Tensor], Tensor]:
    weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_ROWS)
    return lambda states: torch.ops.mkldnn._linear_pointwise(states, weight, linear.bias, "none", [], "")
