"""Reads the files of a model that is stored in FP8 or MXFP4 as if they held plain weights.

transformers can dequantise as it loads, but not the tensors that it has no place for, which an export carries over, and
not on the way to QLoRA's 4 bits. It also ignores scales that have another name than it expects.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rlhf.models.weight_files import WeightFiles

Quantization = Mapping[str, Any]  # the `quantization_config` of a config.json

_FOR_ACTIVATIONS = re.compile(r"[._](activation_scale|input_scale)$|\.[qkv]_scale$")


def take_quantization(config: PreTrainedConfig) -> Quantization:
    """Removes the `quantization_config` from a configuration and returns it. It is empty for plain weights."""
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config())]
    return next(filter(None, found), {})


def method_of(quantization: Quantization) -> str:
    is_old_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    return str(quantization.get("quant_method", "bitsandbytes" if is_old_bitsandbytes else "an unnamed method"))


def can_dequantize(quantization: Quantization) -> bool:
    if method_of(quantization) == "compressed-tensors":
        return quantization.get("format") == "float-quantized" and not quantization.get("transform_config")
    return method_of(quantization) in ("fp8", "mxfp4")


class DequantizedFiles(WeightFiles):
    """A quantised model's tensors under their plain names, without the scales. Quantised ones come in fp32."""

    def __init__(self, find: Callable[[str], str | None], quantization: Quantization) -> None:
        super().__init__(find)
        groups = [group.get("weights") or {} for group in quantization.get("config_groups", {}).values()]
        blocks = [quantization.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
        self._block: list[int] = next(filter(None, blocks), [1, 1])
        self._scales: dict[str, str] = {}  # by the name of the weight
        for name in self._files:
            scales = [f"{name}_scale_inv", f"{name}_scale", re.sub(r"_blocks$", "_scales", name)]
            scales.append(re.sub(r"\.weight$", ".scale", name))
            if scale := next((each for each in scales if each != name and each in self._files), None):
                self._scales[name] = scale
        hidden = {*self._scales.values(), *filter(_FOR_ACTIVATIONS.search, self._files)}
        self._stored = {
            name.removesuffix("_blocks") if name in self._scales else name: name
            for name in self._files
            if name not in hidden
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Tensor:
        stored = self._stored[name]
        weight, scale = super().__getitem__(stored), self._scales.get(stored)
        if scale and stored != name:
            unpacked: Tensor = convert_moe_packed_tensors(weight, super().__getitem__(scale), dtype=torch.float32)
            return unpacked
        is_fp8 = weight.is_floating_point() and weight.itemsize == 1
        if is_fp8 != bool(scale):
            raise ValueError(f"{name} has no scale" if is_fp8 else f"{name} has a scale, but is neither FP8 nor MXFP4")
        return _scaled(weight.float(), super().__getitem__(scale), self._block) if scale else weight

    def as_carried(self, name: str, dtype: torch.dtype) -> Tensor:
        return self[name].to(dtype) if self._stored[name] in self._scales else self[name]

    def dtype(self) -> torch.dtype | None:
        dtypes = (self[name].dtype for name, stored in self._stored.items() if stored not in self._scales)
        return next((dtype for dtype in dtypes if dtype.is_floating_point), None)

    def _is_stored_plainly(self, name: str) -> bool:
        return self._stored[name] not in self._scales and super()._is_stored_plainly(name)


def _scaled(weight: Tensor, scale: Tensor, block: list[int]) -> Tensor:
    """Multiplies matrices by their scales, of which there is one for each matrix, row or block."""
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()  # bytes are exponents
    scale = scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    for dim in (-2, -1):
        size, count = weight.shape[dim], scale.shape[dim]
        if count not in (1, size):
            if math.ceil(size / block[dim]) != count and size % count:
                raise ValueError(f"{count} scales don't fit a side of {size} numbers")
            repeats = block[dim] if math.ceil(size / block[dim]) == count else size // count
            scale = scale.repeat_interleave(repeats, dim).narrow(dim, 0, size)
    return weight * scale
