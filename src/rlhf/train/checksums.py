"""Checksums of a run's files, which show accidental damage. They are no defence against deliberate changes."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

import xxhash

from rlhf.protocols import Ranks
from rlhf.train import durable

_CHUNK_BYTES = 1 << 20
_SHARD = re.compile(r"__(\d+)_\d+\.distcp$")  # torch names each rank's file after that rank


class Checksum(TypedDict):
    bytes: int
    xxh3_128: str


Checksums = dict[str, Checksum]  # by the file's path within its folder


class RunningChecksum:
    """The checksum of the start of a file, which can be extended as the file grows without reading it all again."""

    def __init__(self, path: Path) -> None:
        self._path, self._hash, self._bytes = path, xxhash.xxh3_128(), 0

    def up_to(self, size: int) -> Checksum:
        with self._path.open("rb") as file:
            file.seek(self._bytes)
            while chunk := file.read(min(_CHUNK_BYTES, size - self._bytes)):
                self._hash.update(chunk)
                self._bytes += len(chunk)
        return {"bytes": self._bytes, "xxh3_128": self._hash.hexdigest()}


def of_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def of_files(folder: Path, names: Iterable[str], ranks: Ranks | None = None) -> Checksums:
    """Reads each file as a stream. If `ranks` is given, all ranks must call this, and they share the reading."""
    if ranks is None:
        return {name: _of_file(folder / name) for name in names}
    own = [name for name in names if _writer_of(name) % ranks.size == ranks.index]
    return dict(sorted(entry for share in ranks.gather(lambda: of_files(folder, own)) for entry in share.items()))


def _of_file(path: Path) -> Checksum:
    with durable.reading(path):
        return RunningChecksum(path).up_to(path.stat().st_size)


def _writer_of(name: str) -> int:
    """The rank that wrote a file is the best one to read it, since its node may still have the file in memory."""
    return int(shard[1]) if (shard := _SHARD.search(name)) else 0
