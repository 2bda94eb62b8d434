"""Reads MosaicML's MDS shards, as Compose-RL writes them. MosaicML's library can't be installed with transformers 5."""

import io
import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa

from rlhf.data.readers.files import File
from rlhf.data.readers.json_files import parse
from rlhf.data.readers.rows import MAX_ROW_SIZE, Row, too_large_error
from rlhf.errors import UserError

_CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "zstd": "zstd", "snappy": "snappy"}
_NUMBERS = {
    f"{kind}{bits}": bits + offset  # the byte that names it in an array
    for offset, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
}
_TEXTS: dict[str, Callable[[str], Any]] = {"str": str, "str_int": int, "str_float": float, "str_decimal": Decimal}
_ENCODINGS = {"bytes", "int", "json", "ndarray", *_NUMBERS, *_TEXTS}


def shards(index: File) -> Iterator[tuple[File, str | None, dict[str, Any]]]:
    """Yields each shard's file, its compression codec and its entry in index.json."""
    for entry in json.loads(index.path.read_bytes())["shards"]:
        if entry["format"] != "mds":
            raise UserError(f"{index.name}: its shards are {entry['format']}, not MDS. Write them with MDSWriter.")
        path, codec = index.path.parent / entry["raw_data"]["basename"], None
        if entry["zip_data"] and not path.exists():
            path, codec = index.path.parent / entry["zip_data"]["basename"], entry["compression"].partition(":")[0]
        if not path.is_file():
            raise UserError(f"{index.name} lists the shard {path}, which is missing. Copy the whole folder.")
        yield File(path, str(path)), codec and _CODECS[codec], entry


def read_mds(index: File) -> Iterator[Row]:
    """Yields the rows of every shard that an index.json lists.

    A shard holds its number of rows, each row's offset, a copy of its index entry, and then the rows. A row holds the
    sizes of its variable-length cells, and then the cells.
    """
    for file, codec, entry in shards(index):
        columns = list(zip(entry["column_names"], entry["column_encodings"], entry["column_sizes"], strict=True))
        for name, encoding, _ in columns:
            if encoding.partition(":")[0] not in _ENCODINGS:
                what = "a pickle, which could run code" if encoding == "pkl" else encoding
                raise UserError(f"{file.name}: the column {name!r} is {what}. Write it as json, str, bytes or ndarray.")
        with _open_shard(file, codec, entry) as shard:
            if (count := _integers(shard, 1)[0]) != entry["samples"]:
                raise ValueError(f"{file.name} has {count} rows, where the index has {entry['samples']}")
            offsets = _integers(shard, count + 1)
            _take(shard, offsets[0] - 4 * (count + 2))  # a copy of the entry
            for number, (start, end) in enumerate(pairwise(offsets), 1):
                origin = f"{file.name}, row {number}"
                if end - start > MAX_ROW_SIZE:
                    raise too_large_error(origin)
                sample = io.BytesIO(_take(shard, end - start))
                sizes = [size or _integers(sample, 1)[0] for _, _, size in columns]
                cells = zip(columns, sizes, strict=True)
                yield Row(origin, {name: _value(origin, kind, _take(sample, size)) for (name, kind, _), size in cells})


def _open_shard(file: File, codec: str | None, entry: dict[str, Any]) -> Any:
    """Opens a shard with the codec that the index names. Its first bytes are a count, which could look like gzip's."""
    if codec == "snappy":  # which Arrow can't stream
        return pa.BufferReader(pa.decompress(file.path.read_bytes(), entry["raw_data"]["bytes"], codec))
    return pa.input_stream(file.path, codec, buffer_size=1 << 16)


def _take(stream: IO[bytes], size: int) -> bytes:
    """Reads exactly `size` bytes."""
    if not 0 <= size <= MAX_ROW_SIZE or len(data := stream.read(size)) < size:
        raise ValueError("a shard is cut short")
    return data


def _integers(stream: IO[bytes], count: int, dtype: str = "uint32") -> list[int]:
    return list(np.frombuffer(_take(stream, count * np.dtype(dtype).itemsize), dtype).tolist())


def _value(origin: str, encoding: str, data: bytes) -> Any:
    """Decodes a cell's bytes by its column's MDS encoding."""
    if encoding == "bytes":
        return data
    if encoding == "json":
        return parse(origin, data.decode())
    if encoding in _TEXTS:
        return _TEXTS[encoding](data.decode())
    if not encoding.startswith("ndarray"):
        return np.frombuffer(data, "int64" if encoding == "int" else encoding).item()
    # ndarray[:dtype[:shape]], and what that leaves open comes before the numbers.
    stream, (dtype, stated, *_) = io.BytesIO(data), [*encoding.split(":")[1:], "", ""]
    dtype = dtype or {code: name for name, code in _NUMBERS.items()}[_take(stream, 1)[0]]
    if stated:
        shape = list(map(int, stated.split(",")))
    else:
        axes, width = divmod(_take(stream, 1)[0], 4)
        shape = _integers(stream, axes, f"uint{8 << width}")
    return np.frombuffer(stream.read(), dtype).reshape(shape).tolist()
