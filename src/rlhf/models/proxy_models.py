"""Builds proxies: variants of a model on which the start-up checks run quickly, and in which a fault shows clearly.

A proxy shares the model's weights where it can, and the model itself is never changed.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.models.multimodal import text_decoder

_SHORT_WINDOW = 5  # shorter than the probe's prompts and branches
_WINDOW_WORDS = ("window", "attention_chunk", "floor_scale")  # settings that count tokens
_FEWEST_LAYERS = 2
_LAYERS_WITH_IMAGES = 5  # some models add an image's features after each of their first few
_MOST_TOKENS = 4099  # of the vocabulary; it isn't a whole number of a kernel's tiles, so that edges are tested
_LARGEST_LOGIT = 8.0
_LARGEST_BIAS = 1.0


def with_short_windows(network: PreTrainedModel) -> PreTrainedModel:
    """Returns a proxy whose attention windows are short enough for a probe to cross, and whose soft cap is low.

    A model that has neither a window nor a soft cap on its attention is returned as it is.
    """
    config = copy.deepcopy(network.config)
    text = config.get_text_config()
    windows = [
        name
        for name, value in vars(text).items()
        if any(word in name for word in _WINDOW_WORDS) and "layers" not in name and "pattern" not in name
        if type(value) is int and value > _SHORT_WINDOW
    ]
    changes: dict[str, float] = dict.fromkeys(windows, _SHORT_WINDOW)
    changes |= {"attn_logit_softcapping": 1.0} if getattr(text, "attn_logit_softcapping", None) else {}
    if not changes:
        return network
    for name, value in changes.items():
        setattr(text, name, value)
    with torch.device("meta"):
        proxy = type(network)(config)
    for name, module in network.named_modules():
        if isinstance(module, nn.Linear):  # it may be a quantized one
            proxy.set_submodule(name, module)
    for name, tensor in [
        *network.named_parameters(remove_duplicate=False),
        *network.named_buffers(remove_duplicate=False),
    ]:
        owner, _, attribute = name.rpartition(".")
        setattr(proxy.get_submodule(owner), attribute, tensor)
    proxy.eval()
    return proxy


def _layers_of_every_kind(network: PreTrainedModel, fewest: int) -> int:
    """Returns how many of the decoder's first layers it takes to have one of each kind."""
    kinds = list(getattr(network.config.get_text_config(), "layer_types", None) or [])
    return max([fewest, *(kinds.index(kind) + 1 for kind in kinds)])


def _stacks(module: nn.Module) -> list[nn.ModuleList]:
    lists = (part for part in module.modules() if isinstance(part, nn.ModuleList))
    return [each for each in lists if any(isinstance(layer, GradientCheckpointingLayer) for layer in each)]


@contextmanager
def only_first_layers(network: PreTrainedModel) -> Iterator[None]:
    """Within the block, only the first layers of the decoder and of each tower compute, which makes images cheap.

    The others stay in place, since a tower may read features off them. Each repeats the last output that was computed.
    """
    of_text = _stacks(text_decoder(network))
    with ExitStack() as changes:
        for stack in _stacks(network):
            count = _layers_of_every_kind(network, _LAYERS_WITH_IMAGES) if stack in of_text else 1
            latest: dict[str, Any] = {}
            for layer in stack[:count][-1:]:
                changes.enter_context(layer.register_forward_hook(lambda _, __, out, to=latest: to.update(output=out)))
            for layer in stack[count:]:
                vars(layer)["forward"] = lambda *_, given=latest, **__: given["output"]
                changes.callback(vars(layer).pop, "forward")
        yield


def first_layers(network: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Returns a frozen proxy on `device` with only the first layers, one of each kind, and a small vocabulary."""
    weights = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False) if weight.is_floating_point() else weight
        for weight in network.parameters()
    }
    proxy = copy.deepcopy(network, memo=weights)
    for stack in _stacks(proxy):
        del stack[_layers_of_every_kind(network, _FEWEST_LAYERS) :]
    for layer in (proxy.get_input_embeddings(), proxy.get_output_embeddings()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(weight[:_MOST_TOKENS].clone(), requires_grad=False))
        if (getattr(layer, "padding_idx", None) or 0) >= _MOST_TOKENS:
            layer.padding_idx = None
    return proxy if proxy.device == device else nn.Module.to(proxy, device)


def shrink_biases(proxy: PreTrainedModel) -> None:
    """Gives a proxy small biases of its own in place of large ones.

    With key biases in the hundreds, bf16 moves attention so far that its rounding would hide a kernel's faults.
    """
    for module in proxy.modules():
        if isinstance(module, nn.Linear) and module.bias is not None:
            excess = (module.bias.abs().max() / _LARGEST_BIAS).clamp(min=1)
            module.bias = nn.Parameter(module.bias / excess, requires_grad=False)


@torch.no_grad()
def shrink_logits(proxy: PreTrainedModel, input_ids: list[int]) -> None:
    """Scales down the head of a proxy from `first_layers`, which has its own copy of that matrix.

    A few layers of a trained model give logits so large that their rounding would hide a kernel's faults.
    """
    head, sizes = proxy.get_output_embeddings(), []
    with head.register_forward_hook(lambda _, __, logits: sizes.append(float(logits.abs().max()))):
        proxy(input_ids=torch.tensor([input_ids], device=proxy.device), use_cache=False)
    for weight in head.parameters():
        weight /= max(1, max(sizes, default=0) / _LARGEST_LOGIT)
