"""The floating-point type in which a trained model is exported, and the check that its weights are finite in it."""

import re
from pathlib import Path
from typing import Literal

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from rlhf.errors import UserError

SaveDtype = Literal["fp32", "bf16", "original"]

# The file of a checkpoint's description that holds `model.save_dtype`, unless that is fp32.
SAVE_DTYPE_FILE = "save_dtype.txt"


def stated_dtype(config: PreTrainedConfig) -> torch.dtype | None:
    """Returns the type that a model's config.json gives for its weights, if it gives one."""
    stated = (part.dtype for part in (config, config.get_text_config()))
    return next((dtype for dtype in stated if isinstance(dtype, torch.dtype)), None)


def export_dtype(description: Path, save_dtype: SaveDtype | None = None) -> torch.dtype:
    """Returns the type that `save_dtype` means for a checkpoint. By default it is the checkpoint's own setting."""
    record = description / SAVE_DTYPE_FILE
    setting = save_dtype or (record.read_text(encoding="utf-8").strip() if record.exists() else "fp32")
    if setting == "original":
        return stated_dtype(AutoConfig.from_pretrained(description, trust_remote_code=False)) or torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[setting]


def cast_for_export(network: PreTrainedModel, dtype: torch.dtype) -> None:
    """Casts an fp32 model in place, and refuses it if a weight isn't finite before or after.

    Tensors that transformers loads in fp32 whatever the model's type, such as a router's bias, stay in fp32.
    """
    _expect_finite(network, "as trained. Export an earlier checkpoint, or train again with a lower optimizer.lr.")
    kept = [*(network._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += network._keep_in_fp32_modules or ()
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(re.search(part.replace("*", ".*"), name) for part in kept):
            tensor.data = tensor.data.to(dtype)
    for name in network.config.sub_configs:
        if (part := getattr(network.config, name)) is not None:
            part.dtype = dtype
    _expect_finite(
        network, f"in {str(dtype).removeprefix('torch.')}, whose range is too small. Set model.save_dtype=fp32."
    )


def _expect_finite(network: PreTrainedModel, cause_and_fix: str) -> None:
    for name, weight in network.named_parameters():
        if not weight.isfinite().all():
            raise UserError(f"No model was written, because {name} isn't finite {cause_and_fix}")
