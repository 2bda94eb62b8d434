"""Computes weights with their adapter merged in, and leaves the model as it is."""

import copy
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.models.lora import dequantized
from rlhf.models.peft_layers import ADAPTER_NAME, expert_adapters, lora_layers, original, token_row_layers

# In peft's names: the adapter's own tensors and the originals of trained copies; and what peft inserts in a name.
OF_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_|original_module\.)")
_WRAPPING = re.compile(rf"\.(token_adapter|base_layer|original_module|modules_to_save\.{ADAPTER_NAME})(?=\.)")

Gather = Callable[[Tensor], Tensor]  # returns the whole of a weight that may be sharded


def plain_name(name: str) -> str:
    """Returns the name that a tensor had before the adapter was added."""
    return _WRAPPING.sub("", name)


def adapted_weights(network: nn.Module) -> dict[int, Callable[[Gather], Tensor]]:
    """Returns, by the `id` of each weight that the adapter changes, a function that computes the merged weight."""
    of_experts = expert_adapters(network)
    of_linears = [layer for name, layer in lora_layers(network).items() if name not in of_experts]
    linears = {id(layer.base_layer.weight): partial(_with_lora, layer) for layer in of_linears}
    stacks = {id(layer.get_param()): partial(_stack_with_lora, layer) for layer in of_experts.values()}
    rows = {id(original(layer).weight): partial(_with_rows, layer) for layer in token_row_layers(network).values()}
    return {**linears, **stacks, **rows}


def _with_lora(layer: Any, gathered: Gather) -> Tensor:
    """Returns a linear layer's weight in fp32, with the product of its LoRA matrices added."""
    base = dequantized(layer.base_layer.weight, gathered)
    down, up = (gathered(part[ADAPTER_NAME].weight) for part in (layer.lora_A, layer.lora_B))
    change: Tensor = up.float() @ down.float() * layer.scaling[ADAPTER_NAME]
    return base.float() + (change.T if layer.fan_in_fan_out else change)


def _stack_with_lora(layer: Any, gathered: Gather) -> Tensor:
    """Returns the experts' stacked weight in fp32, with the product of each expert's LoRA matrices added."""
    whole = copy.copy(layer)  # peft knows how the experts are laid out in its two matrices, but not how to gather them
    for name in ("lora_A", "lora_B"):
        vars(whole)[name] = {ADAPTER_NAME: SimpleNamespace(weight=gathered(getattr(layer, name)[ADAPTER_NAME].weight))}
    left, right, scaling = whole.get_delta_factors(ADAPTER_NAME)
    return torch.baddbmm(gathered(layer.get_param()).float(), left.float(), right.float(), alpha=scaling)


def _with_rows(layer: Any, gathered: Gather) -> Tensor:
    """Returns embeddings or a head with the trained rows in place. peft calls them a delta, but they replace rows."""
    base, rows = gathered(original(layer).weight), gathered(layer.token_adapter.trainable_tokens_delta[ADAPTER_NAME])
    indices = torch.tensor(layer.token_adapter.token_indices[ADAPTER_NAME], device=base.device)
    return base.index_copy(0, indices, rows.to(base))
