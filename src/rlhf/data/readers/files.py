"""Opens a file as bytes or as text, whatever its compression and encoding."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from rlhf.data.readers.rows import MAX_ROW_SIZE, too_large
from rlhf.errors import UserError

MAX_EXPANSION = 200
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_UNDECODED = "\udfff"  # no codec gives half of a surrogate pair, so this can mark the line of a bad byte
codecs.register_error("rlhf.mark", lambda error: (_UNDECODED, error.end))


@dataclass(frozen=True)
class File:
    path: Path
    name: str  # for messages
    version: str | None = None  # stands for its contents, where a hub vouches for them

    @contextmanager
    def open(self, codec: str | None = None) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as stored:
            start = stored.peek(4)
            codec = codec or next((name for magic, name in _CODECS.items() if start.startswith(magic)), None)
            yield io.BufferedReader(_Unpacked(stored, codec), 1 << 16) if codec else stored

    def start(self) -> bytes:
        with self.open() as stream:
            return stream.read(64)


class _Unpacked(io.RawIOBase):
    def __init__(self, stored: IO[bytes], codec: str) -> None:
        import pyarrow  # plain text files don't need it

        self._stored, self._stream, self._size = stored, pyarrow.CompressedInputStream(stored, codec), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self._size += count
        if self._size > MAX_ROW_SIZE + MAX_EXPANSION * self._stored.tell():
            raise expands_too_far(self._stored.name, "unpack it first")
        return count


def expands_too_far(name: str, fix: str) -> UserError:
    return UserError(f"{name} unpacks past the limit of {MAX_EXPANSION} times its size. If it is sound, {fix}.")


class Text:
    """Every kind of line end arrives as \\n."""

    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self.name = file, file.name
        with file.open() as stream:  # unpacking alone meets the limit far sooner than parsing would
            for _ in range(0 if stream.seekable() else 3 * MAX_ROW_SIZE >> 20):
                stream.read(1 << 20)
        marked = json.detect_encoding(file.start()[:4])
        self._encoding = encoding if encoding and marked == "utf-8" and not self._shows_utf8() else marked

    def _shows_utf8(self) -> bool:
        """One data.encoding covers every file of a run, and another encoding hardly ever passes for UTF-8."""
        is_ascii = True
        with self.file.open() as stream, io.TextIOWrapper(stream, "utf-8", "rlhf.mark") as text:
            while chunk := text.read(1 << 20):
                if _UNDECODED in chunk:
                    return False
                is_ascii &= chunk.isascii()
        return not is_ascii

    def lines(self) -> Iterator[tuple[int, str]]:
        with self._open() as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_SIZE + 1), ""), 1):
                if _UNDECODED in line or "\0" in line:
                    raise self._undecoded(number, line)
                if len(line) > MAX_ROW_SIZE:
                    raise too_large(f"{self.name}, line {number}")
                yield number, line.removeprefix("\ufeff")  # joined files have marks in the middle

    def chunks(self) -> Iterator[str]:
        number = 1
        with self._open() as stream:
            while chunk := stream.read(1 << 20):
                if bad := [chunk.index(mark) for mark in (_UNDECODED, "\0") if mark in chunk]:
                    raise self._undecoded(number + chunk.count("\n", 0, min(bad)), chunk)
                number += chunk.count("\n")
                yield chunk

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        with self.file.open() as stream, io.TextIOWrapper(stream, self._encoding, "rlhf.mark") as text:
            yield text

    def _undecoded(self, number: int, text: str) -> UserError:
        where, encoding = f"{self.name}, line {number}", self._encoding.upper().removesuffix("-SIG")
        if "\0" in text:
            return UserError(f"{where}: this has NUL bytes, so it is damaged or isn't {encoding}. Save it as UTF-8.")
        return UserError(
            f"{where}: this isn't {encoding}. Save the file as UTF-8, or name its encoding: "
            "Windows and Excel write data.encoding=cp1252 in western Europe and the Americas."
        )
