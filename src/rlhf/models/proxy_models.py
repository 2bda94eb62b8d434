"""Variants of a model for probes to run on. They share its weights, and leave it as it is."""

import copy

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_SHRUNKEN_SPAN = 5  # shorter than the probe's prompts and branches
_SPAN_WORDS = ("window", "attention_chunk", "floor_scale")  # settings that count tokens
_FEWEST_LAYERS = 2
_MOST_TOKENS = 4099  # no whole number of tiles
_LARGEST_LOGIT = 8.0
_LARGEST_BIAS = 1.0


def with_short_windows(network: PreTrainedModel) -> PreTrainedModel:
    """Its windows are short enough for a probe to cross, and a soft cap on its attention low enough to reach."""
    config = copy.deepcopy(network.config)
    text = config.get_text_config()
    spans = [
        name
        for name, value in vars(text).items()
        if any(word in name for word in _SPAN_WORDS) and "layers" not in name and "pattern" not in name
        if type(value) is int and value > _SHRUNKEN_SPAN
    ]
    changes: dict[str, float] = dict.fromkeys(spans, _SHRUNKEN_SPAN)
    changes |= {"attn_logit_softcapping": 1.0} if getattr(text, "attn_logit_softcapping", None) else {}
    if not changes:
        return network
    for name, value in changes.items():
        setattr(text, name, value)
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
    """Frozen, with one layer of each kind and the start of the vocabulary, so that it fits on any device."""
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
    for end in (twin.get_input_embeddings(), twin.get_output_embeddings()):
        for name, weight in list(end.named_parameters(recurse=False)):
            setattr(end, name, nn.Parameter(weight[:_MOST_TOKENS].clone(), requires_grad=False))
        if (getattr(end, "padding_idx", None) or 0) >= _MOST_TOKENS:
            end.padding_idx = None
    return twin if twin.device == device else nn.Module.to(twin, device)


def shrink_biases(twin: PreTrainedModel) -> None:
    """Gives the twin small biases of its own in place of large ones.

    With key biases in the hundreds, bf16 moves attention so far that its rounding would hide a kernel's faults.
    """
    for module in twin.modules():
        if isinstance(module, nn.Linear) and module.bias is not None:
            excess = (module.bias.abs().max() / _LARGEST_BIAS).clamp(min=1)
            module.bias = nn.Parameter(module.bias / excess, requires_grad=False)


@torch.no_grad()
def temper_head(twin: PreTrainedModel, input_ids: list[int]) -> None:
    """A few layers of a trained model give logits so large that their rounding would hide a kernel's faults."""
    head, sizes = twin.get_output_embeddings(), []
    with head.register_forward_hook(lambda _, __, logits: sizes.append(float(logits.abs().max()))):
        twin(input_ids=torch.tensor([input_ids], device=twin.device), use_cache=False)
    for weight in head.parameters():
        weight /= max(1, max(sizes, default=0) / _LARGEST_LOGIT)
