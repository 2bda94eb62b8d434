"""The `model` settings."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from rlhf.models.lora import LoraSettings
from rlhf.models.multimodal import VisionUse
from rlhf.settings import Settings

SaveDtype = Literal["fp32", "bf16", "original"]


class KernelSettings(Settings):
    """The `model.kernels` settings: a backend for each part of the model."""

    head: Literal["auto", "torch", "triton", "liger", "c"]
    attention: Literal["auto", "torch", "varlen", "flash_attn", "c"]
    layers: Literal["auto", "torch", "liger", "c", "cpu"]
    decoding: Literal["auto", "torch", "triton", "c"]
    recurrence: Literal["auto", "torch", "installed"] = "auto"


class ModelSettings(Settings):
    """The `model` settings."""

    path: str = Field(min_length=1)
    revision: str | None
    gradient_checkpointing: bool | Literal["auto", "selective"]
    kernels: KernelSettings
    lora: LoraSettings
    save_dtype: SaveDtype = "fp32"
    balance_loss_coef: float = Field(0, ge=0)
    trust_remote_code: bool = False
    vision: bool | Literal["auto"] = "auto"  # a run resolves "auto" before it loads a model
    freeze_vision: bool = True
    processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    image_cache_gb: float = Field(2, ge=0)

    @property
    def sees_images(self) -> bool:
        return self.vision is True

    @property
    def trains_vision(self) -> bool:
        return self.sees_images and not self.freeze_vision

    @property
    def vision_use(self) -> VisionUse:
        return "trained" if self.trains_vision else "frozen" if self.sees_images else "unused"

    def frozen(self) -> Self:
        """Returns the settings of a copy that isn't trained, and so needs no adapter or gradient checkpointing."""
        whole = self.lora.model_copy(update={"rank": 0, "quantize": False})
        untrained = {"gradient_checkpointing": False, "balance_loss_coef": 0, "freeze_vision": True}
        return self.model_copy(update={"lora": whole, **untrained})


def read_lora_settings(file: Path) -> ModelSettings:
    """Reads the `model` settings in a LoRA checkpoint. Those that state no version of the adapter are of the first."""
    saved = json.loads(file.read_text(encoding="utf-8"))
    return ModelSettings.model_validate(saved | {"lora": {"version": 1} | saved["lora"]})
