"""Converts the weights of linear layers and experts once a rollout to the form in which they are multiplied.

A decoding step has few rows, so converting a weight in every matrix product would take longer than the product.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.kernels.matmul import linear_fp32, product, suits_onednn
from rlhf.models.experts import ExpertsForward
from rlhf.models.language_model import LanguageModel
from rlhf.models.multimodal import text_decoder

_TYPICAL_ROWS = 32
_SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]  # which usually have the same input

_Forward = Callable[[Tensor], Tensor]


@contextmanager
def prepacked_weights(model: LanguageModel) -> Iterator[None]:
    """Within the block, linear layers use weights in the compute type, which an x86 CPU has laid out for oneDNN.

    Experts use weights that are cast too, with their adapter merged in. The copies take the memory that the
    gradients will need later.
    """
    # A tower stays as it is in training, so that its cached features are the same whoever has computed them.
    parts = [*text_decoder(model.network).modules(), *model.network.get_output_embeddings().modules()]
    linears = [module for module in dict.fromkeys(parts) if type(module) is nn.Linear]
    forwards = _experts_forwards(model)
    reordered = {linear for linear in linears if suits_onednn(linear.weight, model.compute_dtype)}
    forwards.update(_onednn_forwards(model, reordered).items())
    if model.compute_dtype != torch.float32:
        forwards.update((linear, _cast_forward(linear, model)) for linear in linears if linear not in reordered)
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": own} if own else {})


def _experts_forwards(model: LanguageModel) -> dict[nn.Module, Callable[..., Tensor]]:
    """Returns a `forward` for each module of experts, with the very weights that a training pass computes."""
    own = {module: vars(module).get("forward") for module in model.modules()}
    with torch.no_grad(), model.autocast():
        return {module: each.with_current_weights() for module, each in own.items() if isinstance(each, ExpertsForward)}


def _cast_forward(linear: nn.Linear, model: LanguageModel) -> _Forward:
    """Returns a layer's `forward` with a copy of its weight in the model's compute type."""
    weight = linear.weight.to(model.compute_dtype)
    if model.paths.fused_head is not None and linear is model.network.get_output_embeddings():
        # As in the trainer's fused head, logits aren't rounded.
        return lambda states: linear_fp32(states.to(weight.dtype), weight, linear.bias)
    bias = None if linear.bias is None else linear.bias.to(weight.dtype)
    return lambda states: F.linear(states, weight, bias)


def _onednn_forwards(model: LanguageModel, linears: set[nn.Linear]) -> dict[nn.Linear, _Forward]:
    """Returns a `forward` through oneDNN for each of these layers. Siblings share one product."""
    forwards: dict[nn.Linear, _Forward] = {}
    for module in model.modules():
        for names in _SIBLINGS:
            siblings = [each for name, each in module.named_children() if name in names and each in linears]
            if len({(each.weight.shape[1], each.bias is None) for each in siblings}) == 1:
                fused = _FusedLinears(siblings, model.compute_dtype)
                forwards |= {each: partial(fused.forward, index) for index, each in enumerate(siblings)}
        if module in linears and module not in forwards:
            forwards[module] = _onednn_product([module], model.compute_dtype)
    return forwards


def _onednn_product(linears: Sequence[nn.Linear], dtype: torch.dtype) -> _Forward:
    """Returns a function that computes the layers' outputs side by side, from one reordered weight."""
    weights = [each.weight.to(dtype) for each in linears]
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights) if weights[1:] else weights[0], _TYPICAL_ROWS)
    bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears]).to(dtype)
    return lambda states: product(states.to(dtype), weight, bias)


class _FusedLinears:
    """Computes several layers in one product. The first to be given an input keeps the others' results for them."""

    def __init__(self, linears: Sequence[nn.Linear], dtype: torch.dtype) -> None:
        self._product = _onednn_product(linears, dtype)
        self._widths = [len(each.weight) for each in linears]
        self._results: dict[int, tuple[Tensor, Tensor]] = {}

    def forward(self, index: int, states: Tensor) -> Tensor:
        if index not in self._results or self._results[index][0] is not states:
            results = self._product(states).split_with_sizes(self._widths, dim=-1)
            self._results = {each: (states, result) for each, result in enumerate(results)}
        return self._results.pop(index)[1]
