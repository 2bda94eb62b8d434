"""Reads Parquet and Arrow, a few rows at a time."""

from collections.abc import Iterator
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq

from rlhf.data.readers.files import File
from rlhf.data.readers.json_files import parse
from rlhf.data.readers.rows import MAX_ROW_SIZE, Row, too_large_error
from rlhf.errors import UserError

_BATCH = 256


def read_arrow(file: File) -> Iterator[Row]:
    """Yields the rows of a Parquet or Arrow file as plain Python values."""
    number = 0
    for batch in _batches(file):
        if len(set(batch.schema.names)) < batch.num_columns:
            raise UserError(f"{file.name}: two of its columns {batch.schema.names} have one name. Rename one.")
        if batch.nbytes > MAX_ROW_SIZE:
            for n in range(len(batch)):
                if batch.slice(n, 1).nbytes > MAX_ROW_SIZE:
                    raise too_large_error(f"{file.name}, row {number + n + 1}")
        special = [field for field in batch.schema if "extension<" in str(field.type) or "[ns" in str(field.type)]
        for values in batch.to_pylist(maps_as_pydicts="strict" if "map<" in str(batch.schema.types) else None):
            origin = f"{file.name}, row {(number := number + 1)}"
            for field in special:
                values[field.name] = _plain(origin, values[field.name], field.type)
            yield Row(origin, values, is_padded=True)


def _batches(file: File) -> Iterator[Any]:
    """Yields small record batches from Parquet, or from Arrow's file or stream format."""
    start = file.head()
    with file.open_seekable() as stream:
        if start.startswith(b"PAR1"):
            yield from pq.ParquetFile(stream, buffer_size=1 << 20).iter_batches(_BATCH, use_threads=False)
            return
        if start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        yield from (batch.slice(n, _BATCH) for batch in batches for n in range(0, len(batch), _BATCH))


def _plain(origin: str, value: Any, kind: Any) -> Any:
    """Converts a value of the Arrow type `kind` to plain Python.

    `datasets` stores a column of mixed types as JSON text, and Arrow returns times in nanoseconds as pandas objects.
    """
    if isinstance(kind, pa.JsonType) and value is not None:
        return parse(origin, value)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        is_map = pa.types.is_map(kind)
        return {key: _plain(origin, item, kind.item_type if is_map else kind[key].type) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(origin, item, kind.value_type) for item in value]
    if hasattr(value, "to_pydatetime"):
        return value.to_pydatetime(warn=False)
    if hasattr(value, "to_pytimedelta"):
        return value.to_pytimedelta()
    return str(value) if isinstance(value, UUID) else value
