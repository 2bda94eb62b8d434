"""Finds, switches and reads what peft has put into a model, without importing peft.

There are three kinds: LoRA layers, trained copies of whole modules (`modules_to_save`), and embeddings or heads with
trained rows (`trainable_token_indices`). Each keeps the frozen original, which serves as the reference model.
"""

import copy
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

# peft imports bitsandbytes for any adapter, which on some CPUs warns that it lacks an optional 4-bit kernel.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))

ADAPTER_NAME = "default"


def _instances(model: nn.Module, peft_class: str) -> dict[str, Any]:
    """Returns the modules of one of peft's classes, by name. If peft hasn't been imported, there can be none."""
    package, _, name = peft_class.rpartition(".")
    kind = getattr(sys.modules.get(package), name, ())
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return _instances(model, "peft.tuners.lora.LoraLayer")


def expert_adapters(model: nn.Module) -> dict[str, Any]:
    """Returns those of the LoRA layers that adapt a stacked weight. Each wraps the whole module of experts."""
    return _instances(model, "peft.tuners.lora.layer.ParamWrapper")


def copied_modules(model: nn.Module) -> dict[str, Any]:
    return _instances(model, "peft.utils.other.ModulesToSaveWrapper")


def token_row_layers(model: nn.Module) -> dict[str, Any]:
    return _instances(model, "peft.utils.other.TrainableTokensWrapper")


def vocabulary_layers(network: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the layers with a row for each token, by name: the input embeddings, and then the head."""
    names = {module: name for name, module in network.named_modules()}
    return {names[layer]: layer for layer in (network.get_input_embeddings(), network.get_output_embeddings())}


def original(module: nn.Module) -> Any:
    """Returns the frozen module beneath a trained copy or trained rows. Any other module is returned as it is."""
    return getattr(module, "original_module", module)


def weight_and_bias(head: Any) -> tuple[Tensor, Tensor | None]:
    """Returns what a linear head computes with now. peft's layer for trained rows doesn't pass its bias on."""
    return head.weight, (original(head) if token_row_layers(head) else head).bias


def switch_adapter(model: nn.Module, is_on: bool) -> None:
    """Turns the adapter on or off. peft's own switch also flips `requires_grad`, which sharded weights must keep."""
    for layer in lora_layers(model).values():
        layer.set_scale(ADAPTER_NAME, int(is_on))
    rows = token_row_layers(model).values()
    for module in [*copied_modules(model).values(), *rows, *(layer.token_adapter for layer in rows)]:
        module._disable_adapters = not is_on


@contextmanager
def unwrapped(network: nn.Module) -> Iterator[None]:
    """Puts plain modules with the trained weights in the place of trained copies and rows, while generating.

    Otherwise peft would copy the whole embedding matrix for every token that is generated.
    """
    copies, rows = copied_modules(network), token_row_layers(network)
    plain = {name: wrapper.modules_to_save[ADAPTER_NAME] for name, wrapper in copies.items()}
    merged: dict[int, nn.Parameter] = {}  # by the original matrix, so that tied layers share one
    for name, wrapper in rows.items():
        if id(original(wrapper).weight) not in merged:
            merged[id(original(wrapper).weight)] = nn.Parameter(wrapper.weight, requires_grad=False)
        shared = {id(weight): weight for weight in original(wrapper).parameters()}
        plain[name] = copy.deepcopy(original(wrapper), memo=shared | merged)
    try:
        for name, module in plain.items():
            network.set_submodule(name, module)
        yield
    finally:
        for name, wrapper in (copies | rows).items():
            network.set_submodule(name, wrapper)
