"""Reads single tensors from a model's files, such as the heads and towers that transformers doesn't load."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

_MODEL_FORMATS = [(SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)]


class WeightFiles:
    """The tensors in a model's files, by name. `find` returns the path of one of the model's files, or None.

    A format is the name of a single file and that of an index of shards. The first format that is found is used.
    """

    def __init__(
        self, find: Callable[[str], str | None], formats: Sequence[tuple[str, str | None]] = _MODEL_FORMATS
    ) -> None:
        self._find = find
        self._files: dict[str, str] = {}
        for whole, index in formats:
            if path := find(whole):
                self._files = dict.fromkeys(_names(path), whole)
            elif index and (path := find(index)):
                self._files = json.loads(Path(path).read_text(encoding="utf-8"))["weight_map"]
            if self._files:
                break

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        path = str(self._find(self._files[name]))
        if not path.endswith(".safetensors"):
            return _pickled(path)[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def as_carried(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns a tensor as an export carries it over: as it is stored, or in `dtype` if it had to be dequantised."""
        return self[name]

    def dtype(self) -> torch.dtype | None:
        """Returns the type of the first floating-point tensor, which is how transformers tells a model's type."""
        dtypes = (self[name].dtype for name in self._files)
        return next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), None)


def _names(path: str) -> list[str]:
    if not path.endswith(".safetensors"):
        return list(_pickled(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _pickled(path: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return tensors
