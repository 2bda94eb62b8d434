"""Writes a model's safetensors files from a stream of tensors. `save_file` would need a whole file's in memory."""

import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

_SHARD_SIZE = "50GB"  # as in `save_pretrained`
_LENGTH = struct.Struct("<Q")  # of the header, with which a file begins


def write_weight_files(planned: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Writes `tensors`, whose names, shapes and types are those of the meta tensors in `planned`."""
    split = split_state_dict_into_shards_factory(
        dict(planned),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_SIZE,
    )
    offsets: dict[str, int] = {}
    for file, names in split.filename_to_tensors.items():
        offsets |= _write_header({name: planned[name] for name in names}, folder / file)
    for name, tensor in tensors:
        assert (tensor.shape, tensor.dtype) == (planned[name].shape, planned[name].dtype)
        with (folder / split.tensor_to_filename[name]).open("r+b") as stream:
            stream.seek(offsets.pop(name))
            stream.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        del tensor  # before the next layer is read
    assert not offsets
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _write_header(planned: Mapping[str, Tensor], path: Path) -> dict[str, int]:
    """Begins a file, and returns where in it each tensor belongs. Wider types come first, so that all are aligned."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, tensor in sorted(planned.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": _type_name(tensor.dtype), "shape": tensor.shape, "data_offsets": [starts[name], end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH.size)
    path.write_bytes(_LENGTH.pack(len(header)) + header)
    return {name: _LENGTH.size + len(header) + start for name, start in starts.items()}


def _type_name(dtype: torch.dtype) -> str:
    """Asks safetensors what it calls a type, by having it write an empty tensor."""
    return str(json.loads(save({"empty": torch.empty(0, dtype=dtype)})[_LENGTH.size :])["empty"]["dtype"])
