"""Prepares linear layers' weights once a rollout. With a few rows, doing so in each product dominates."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.kernels.matmul import linear_fp32, product, suits_onednn
from rlhf.models.language_model import LanguageModel

_TYPICAL_ROWS = 32
_SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]  # which usually have the same input

_Forward = Callable[[Tensor], Tensor]


@contextmanager
def prepacked_weights(model: LanguageModel) -> Iterator[None]:
    """Casts them for bf16, or lays them out for oneDNN on an x86 CPU. The copy takes the room of the later gradient."""
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    if model.compute_dtype == torch.float32:
        forwards = _reordered(model, {linear for linear in linears if suits_onednn(linear.weight)})
    else:
        forwards = {linear: _cast(linear, model) for linear in linears}
    before = {linear: vars(linear).get("forward") for linear in forwards}
    try:
        for linear, forward in forwards.items():
            vars(linear)["forward"] = forward
        yield
    finally:
        for linear, own in before.items():
            vars(linear).pop("forward", None)
            vars(linear).update({"forward": own} if own else {})


def _cast(linear: nn.Linear, model: LanguageModel) -> _Forward:
    weight = linear.weight.to(model.compute_dtype)
    if model.paths.fused_head is not None and linear is model.network.get_output_embeddings():
        # As in the trainer's fused head, logits aren't rounded.
        return lambda states: linear_fp32(states.to(weight.dtype), weight, linear.bias)
    bias = None if linear.bias is None else linear.bias.to(weight.dtype)
    return lambda states: F.linear(states, weight, bias)


def _reordered(model: LanguageModel, linears: set[nn.Linear]) -> dict[nn.Linear, _Forward]:
    forwards: dict[nn.Linear, _Forward] = {}
    for module in model.modules():
        for names in _SIBLINGS:
            siblings = [each for name, each in module.named_children() if name in names and each in linears]
            if len({(each.weight.shape[1], each.bias is None) for each in siblings}) == 1:
                joined = _Joined(siblings)
                forwards |= {each: partial(joined.part, place) for place, each in enumerate(siblings)}
        if module in linears and module not in forwards:
            forwards[module] = _one_product([module])
    return forwards


def _one_product(linears: Sequence[nn.Linear]) -> _Forward:
    weight = torch.cat([each.weight for each in linears]) if linears[1:] else linears[0].weight
    bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears])
    return partial(product, weight=torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias=bias)


class _Joined:
    """One product for several layers. The first to be given an input computes the others' results too."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self._product = _one_product(linears)
        self._widths = [len(each.weight) for each in linears]
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def part(self, place: int, states: Tensor) -> Tensor:
        if place not in self._waiting or self._waiting[place][0] is not states:
            results = self._product(states).split_with_sizes(self._widths, dim=-1)
            self._waiting = {each: (states, result) for each, result in enumerate(results)}
        return self._waiting.pop(place)[1]
