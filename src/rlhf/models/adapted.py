"""Finds and switches the LoRA layers of a model, without importing peft."""

import sys
from typing import Any

from torch import nn


def adapted_layers(model: nn.Module) -> list[Any]:
    peft_lora = sys.modules.get("peft.tuners.lora")
    return [module for module in model.modules() if peft_lora and isinstance(module, peft_lora.LoraLayer)]


def scale_adapter(model: nn.Module, factor: float) -> None:
    """peft's own switch also flips `requires_grad`, which sharded weights must keep."""
    for layer in adapted_layers(model):
        layer.set_scale("default", factor)
