"""Reads single tensors, or parts of them, from a model's files."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from rlhf.types import Index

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

    def part(self, name: str, index: Index, shape: torch.Size) -> Tensor:
        """Returns a part of a tensor that must have this shape. Of a safetensors file, only that part is read."""
        if not index or not self._is_stored_plainly(name):
            return _part(name, whole := self[name], whole.shape, index, shape)
        with safe_open(str(self._find(self._files[name])), "pt") as file:
            return _part(name, unread := file.get_slice(name), unread.get_shape(), index, shape)

    def _is_stored_plainly(self, name: str) -> bool:
        return self._files[name].endswith(".safetensors")

    def state_dict(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns what `from_pretrained` takes as `state_dict`, which reads each tensor only when its turn comes."""
        return {name: _UnreadTensor(self, name) for name in names}

    def as_carried(self, name: str, dtype: torch.dtype) -> Tensor:
        """Returns a tensor as an export carries it over: as it is stored, or in `dtype` if it had to be dequantised."""
        return self[name]

    def dtype(self) -> torch.dtype | None:
        """Returns the type of the first floating-point tensor, which is how transformers tells a model's type."""
        dtypes = (self[name].dtype for name in self._files)
        return next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), None)


@dataclass(frozen=True)
class _UnreadTensor:
    """A tensor that is read by indexing it, as transformers reads the slices of a safetensors file."""

    files: WeightFiles
    name: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.files[self.name][index]


def _part(name: str, tensor: Any, stored_shape: Sequence[int], index: Index, shape: torch.Size) -> Tensor:
    if tuple(stored_shape) != tuple(shape):
        raise ValueError(f"{name} isn't of the configured size")
    found: Tensor = tensor[index]
    return found


def _names(path: str) -> list[str]:
    if not path.endswith(".safetensors"):
        return list(_pickled(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _pickled(path: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return tensors
