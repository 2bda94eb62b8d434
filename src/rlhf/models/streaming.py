"""A model's whole weights, a layer at a time, however a strategy has spread them. An adapter is merged in."""

import copy
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf.models.adapted import adapted_layers
from rlhf.models.language_model import LanguageModel
from rlhf.protocols import Weights

_NETWORK = "network."
_BASE = ".base_layer."
_LAYER = re.compile(r".*?\.\d+\.|.*")


def whole_weights(policy: Weights, dtype: torch.dtype, as_in_files: bool) -> Iterator[tuple[str, Tensor]]:
    """All ranks go through them together. Files name and cut some otherwise than transformers does, as with experts."""
    model, whole = policy.parts()
    assert isinstance(model, LanguageModel)
    network, buffers = model.network, dict(model.network.named_buffers())
    # How the first rank's files were read is unknown to the others, and all must give the same names.
    usual = copy.copy(network)
    vars(usual)["_weight_conversions"] = None
    adapted = set(adapted_layers(network))
    layers = {name: module for name, module in network.named_modules() if module in adapted}

    def read(name: str) -> Tensor:
        if name in buffers:
            return buffers[name].to(policy.device)
        owner, _, attribute = name.partition(_BASE)
        weight = _merged(layers[owner], _NETWORK + owner, whole) if attribute == "weight" else whole(_NETWORK + name)
        return weight.detach().to(dtype)

    names = [name for name, _ in network.named_parameters() if ".lora_" not in name]
    names += [name for name in buffers if _is_stored(network, name)]
    for _, layer in itertools.groupby(names, lambda name: _LAYER.findall(name)[0]):
        tensors = {name.replace(_BASE, "."): read(name) for name in layer}
        for name, tensor in (revert_weight_conversion(usual, tensors) if as_in_files else tensors).items():
            yield name, tensor.contiguous()


def _is_stored(network: torch.nn.Module, buffer: str) -> bool:
    owner, _, name = buffer.rpartition(".")
    return name not in network.get_submodule(owner)._non_persistent_buffers_set


def _merged(layer: Any, name: str, whole: Callable[[str], Tensor]) -> Tensor:
    base, down, up = (whole(f"{name}.{part}.weight") for part in ("base_layer", "lora_A.default", "lora_B.default"))
    if (quantization := getattr(layer.base_layer.weight, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        base = dequantize_4bit(base.data, quantization)
    change: Tensor = up.detach().float() @ down.detach().float() * layer.scaling["default"]
    return base.detach().float() + (change.T if layer.fan_in_fan_out else change)
