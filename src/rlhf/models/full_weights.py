"""Gathers a policy's full weights a layer at a time, however they are sharded, to send them to a generator."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf.models.language_model import LanguageModel
from rlhf.models.peft_layers import ADAPTER_NAME, lora_layers, original, token_row_layers
from rlhf.protocols import WeightProvider

_NETWORK = "network."
# In peft's names: the adapter's own tensors and the originals of trained copies; and what peft inserts in a name.
_NOT_SENT = re.compile(r"\.(lora_|trainable_tokens_|original_module\.)")
_WRAPPING = re.compile(rf"\.(token_adapter|base_layer|modules_to_save\.{ADAPTER_NAME})(?=\.)")
_LAYER = re.compile(r".*?\.\d+\.|.*")


def named_full_weights(policy: WeightProvider, dtype: torch.dtype, as_in_files: bool) -> Iterator[tuple[str, Tensor]]:
    """Yields each weight's name and full tensor, with any adapter merged in. All ranks must iterate together.

    With `as_in_files`, tensors are named and split as in a model's files. For some, such as experts, that differs from
    how transformers holds them in memory.
    """
    model, full_tensor = policy.parts()
    assert isinstance(model, LanguageModel)
    network, buffers = model.network, dict(model.network.named_buffers())
    # How the first rank's files were read is unknown to the others, and all must give the same names.
    unconverted = copy.copy(network)
    vars(unconverted)["_weight_conversions"] = None
    names = {id(weight): _NETWORK + name for name, weight in network.named_parameters()}
    adapted = {id(layer.base_layer.weight): partial(_with_lora, layer) for layer in lora_layers(network).values()}
    adapted |= {id(original(layer).weight): partial(_with_rows, layer) for layer in token_row_layers(network).values()}

    def gathered(weight: Tensor) -> Tensor:
        return full_tensor(names[id(weight)]).detach()

    def read(name: str) -> Tensor:
        if name in buffers:
            return buffers[name].to(policy.device)
        weight = network.get_parameter(name)
        return (adapted[id(weight)](gathered) if id(weight) in adapted else gathered(weight)).to(dtype)

    stored = [*dict(network.named_parameters()), *(name for name in buffers if _is_stored(network, name))]
    for _, layer in itertools.groupby(
        itertools.filterfalse(_NOT_SENT.search, stored), lambda name: _LAYER.findall(name)[0]
    ):
        tensors = {_WRAPPING.sub("", name): read(name) for name in layer}
        for name, tensor in (revert_weight_conversion(unconverted, tensors) if as_in_files else tensors).items():
            yield name, tensor.contiguous()


def _is_stored(network: torch.nn.Module, buffer: str) -> bool:
    owner, _, name = buffer.rpartition(".")
    return name not in network.get_submodule(owner)._non_persistent_buffers_set


def _with_lora(layer: Any, gathered: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns a linear layer's weight in fp32, with the product of its LoRA matrices added."""
    parts = layer.base_layer, layer.lora_A[ADAPTER_NAME], layer.lora_B[ADAPTER_NAME]
    base, down, up = (gathered(part.weight) for part in parts)
    if (quantization := getattr(layer.base_layer.weight, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        base = dequantize_4bit(base.data, quantization)
    change: Tensor = up.float() @ down.float() * layer.scaling[ADAPTER_NAME]
    return base.float() + (change.T if layer.fan_in_fan_out else change)


def _with_rows(layer: Any, gathered: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns embeddings or a head with the trained rows in place. peft calls them a delta, but they replace rows."""
    base, rows = gathered(original(layer).weight), gathered(layer.token_adapter.trainable_tokens_delta[ADAPTER_NAME])
    indices = torch.tensor(layer.token_adapter.token_indices[ADAPTER_NAME], device=base.device)
    return base.index_copy(0, indices, rows.to(base))
