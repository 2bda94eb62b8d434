"""Variants of a model for probes to run on. They share its weights, and leave it as it is."""

import copy

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_SHRUNKEN_SPAN = 5  # shorter than the probe's prompts and branches
_SPAN_WORDS = ("window", "attention_chunk", "floor_scale")  # settings that count tokens
_FEWEST_LAYERS = 2


def with_short_windows(network: PreTrainedModel) -> PreTrainedModel:
    """Its windows are short enough for a probe to cross."""
    config = copy.deepcopy(network.config)
    text = config.get_text_config()
    spans = [
        name
        for name, value in vars(text).items()
        if any(word in name for word in _SPAN_WORDS) and "layers" not in name and "pattern" not in name
        if type(value) is int and value > _SHRUNKEN_SPAN
    ]
    if not spans:
        return network
    for name in spans:
        setattr(text, name, _SHRUNKEN_SPAN)
    with torch.device("meta"):
        twin = type(network)(config)
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear):  # it may be a quantized one
            twin.set_submodule(name, module)
    for name, tensor in [
        *network.named_parameters(remove_duplicate=False),
        *network.named_buffers(remove_duplicate=False),
    ]:
        owner, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(owner), attribute, tensor)
    twin.eval()
    return twin


def first_layers(network: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Frozen, and with just enough layers to have one of each kind, so that it fits on a device however deep it was."""
    kinds = list(getattr(network.config.get_text_config(), "layer_types", None) or [])
    count = max([_FEWEST_LAYERS, *(kinds.index(kind) + 1 for kind in kinds)])
    weights = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False) if weight.is_floating_point() else weight
        for weight in network.parameters()
    }
    twin = copy.deepcopy(network, memo=weights)
    for stack in [module for module in twin.modules() if isinstance(module, nn.ModuleList)]:
        if any(isinstance(layer, GradientCheckpointingLayer) for layer in stack):
            del stack[count:]
    return twin if twin.device == device else nn.Module.to(twin, device)
