"""Stores tokenised rows in an Arrow file, which every rank maps into memory instead of reading."""

import copyreg
import io
import json
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self, overload
from uuid import uuid4

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rlhf.errors import UserError
from rlhf.images.image import Image
from rlhf.types import T

_SCHEMA = pa.schema({"record": pa.large_binary(), "length": pa.int64(), "holdout_key": pa.int64()})
_PLAIN_CLASSES = {
    "rlhf.types": {"Prompt", "Example", "Group", "Branch"},
    "rlhf.images.image": {"Image", "ImageTokens"},
    "rlhf.data.readers.rows": {"Numeral"},
    "rlhf.data.records": {"_parse_datetime"},
    "datetime": {"date", "time", "timedelta"},
    "decimal": {"Decimal"},
}


def _parse_datetime(text: str) -> datetime:
    return datetime.fromisoformat(text)


class _Pickler(pickle.Pickler):
    """A pickler that writes an image without its bytes, and a datetime as text, which needs no time zone class."""

    dispatch_table = copyreg.dispatch_table | {
        datetime: lambda moment: (_parse_datetime, (moment.isoformat(),)),
        Image: Image.as_stored,
    }


class _SafeUnpickler(pickle.Unpickler):
    """An unpickler that builds only plain values, so that a file in a shared cache can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in prepared data")
        return super().find_class(module, name)


def record_batch(entries: Sequence[tuple[object, int, int]]) -> pa.RecordBatch:
    """Packs entries into an Arrow batch. Each entry is a record, its length in tokens and its holdout key."""

    def packed(record: object) -> bytes:
        _Pickler(buffer := io.BytesIO()).dump(record)
        return buffer.getvalue()

    rows = [dict(zip(_SCHEMA.names, (packed(record), *rest), strict=True)) for record, *rest in entries]
    return pa.RecordBatch.from_pylist(rows, _SCHEMA)


@contextmanager
def write_records(path: Path, summary: dict[str, Any]) -> Iterator[pa.RecordBatchFileWriter]:
    """Opens a file of records for writing. It appears at `path` only once it is complete.

    The caller may fill `summary` while it writes. It is stored at the end, with an empty last batch.
    """
    draft = path.with_suffix(f".{uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            with pa.ipc.new_file(file, _SCHEMA) as writer:
                yield writer
                writer.write_batch(record_batch([]), custom_metadata={"summary": json.dumps(summary)})
            file.flush()
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True, eq=False)
class Records(Sequence[T]):
    """A read-only sequence of tokenised rows. A slice, mask or array of indices gives a view, and copies no record."""

    _table: pa.Table
    _places: NDArray[np.int64]
    dropped: int = 0  # rows of the sources that were bad or unusable

    @classmethod
    def open(cls, path: Path) -> tuple[Self, dict[str, Any]]:
        """Maps a file that `write_records` wrote, and returns its records and its summary."""
        file = pa.ipc.open_file(pa.memory_map(str(path)))
        _, metadata = file.get_batch_with_custom_metadata(file.num_record_batches - 1)
        table = file.read_all()
        return cls(table, np.arange(len(table))), json.loads(metadata["summary"])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenates several sequences of records."""
        starts = np.cumsum([0, *(len(part._table) for part in parts)])
        places = np.concatenate([part._places + start for part, start in zip(parts, starts, strict=False)])
        return cls(pa.concat_tables(part._table for part in parts), places, sum(part.dropped for part in parts))

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, place: int) -> T: ...

    @overload
    def __getitem__(self, place: slice | NDArray[Any]) -> Self: ...

    def __getitem__(self, place: int | slice | NDArray[Any]) -> T | Self:
        """Returns one record, or a view of several. A record is unpickled anew each time, so it may be changed."""
        if isinstance(place, slice | np.ndarray):
            return type(self)(self._table, self._places[place], self.dropped)
        packed = self._table["record"][int(self._places[place])].as_py()
        try:
            record: T = _SafeUnpickler(io.BytesIO(packed)).load()
        except (pickle.UnpicklingError, EOFError, ValueError) as error:
            raise UserError(f"The prepared data is damaged ({error}). Empty its folder, data.cache_dir.") from error
        return record

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each record's length in tokens."""
        return self._numbers("length")

    @property
    def holdout_keys(self) -> NDArray[np.int64]:
        """A hash of each record's prompt or document. Records with the same key are held out together."""
        return self._numbers("holdout_key")

    def _numbers(self, name: str) -> NDArray[np.int64]:
        numbers: NDArray[np.int64] = self._table[name].to_numpy()[self._places]
        return numbers

    def longest_first(self) -> Self:
        return self[np.argsort(-self.lengths, kind="stable")]

    def evenly_spaced(self, most: int) -> Self:
        """Returns at most `most` records, spread evenly over the whole sequence."""
        return self[np.linspace(0, len(self), min(most, len(self)), endpoint=False, dtype=np.int64)]
