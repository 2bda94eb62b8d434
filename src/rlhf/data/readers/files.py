"""Opens a data file as bytes or as text. xopen unpacks it, and the standard library decodes it."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from xopen import xopen

from rlhf.data.readers.rows import MAX_ROW_SIZE, too_large_error
from rlhf.errors import UserError

MAX_EXPANSION = 200  # how many times its own size a compressed file may unpack to


@dataclass(frozen=True)
class File:
    """A data file on this machine, which may be compressed."""

    path: Path
    name: str  # what messages call it
    version: str | None = None  # changes with its contents, where a hub says so. It saves hashing the file

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file as a stream of unpacked bytes."""
        # Given no name, xopen goes by the contents. Names mislead, as when a browser unpacks a .gz while it downloads.
        with os.fdopen(os.open(self.path, os.O_RDONLY), "rb") as stored, xopen(stored, "rb", threads=0) as stream:
            yield stream

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Opens the file for a reader that jumps about in it, by way of a temporary copy if it is compressed."""
        with self.open() as stream:
            if isinstance(getattr(stream, "raw", None), io.FileIO):
                yield stream
                return
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(stream, unpacked)
                unpacked.seek(0)
                yield unpacked

    def head(self) -> bytes:
        """Returns the first few unpacked bytes, which tell a binary format."""
        with self.open() as stream:
            return stream.read(64)

    @property
    def max_unpacked_size(self) -> int:
        return MAX_ROW_SIZE + MAX_EXPANSION * self.path.stat().st_size

    def check_unpacked_size(self) -> None:
        """Refuses a decompression bomb, before any time goes into parsing it."""
        with self.open() as stream:
            stream.seek(self.max_unpacked_size)
            if stream.read(1):
                raise expansion_error(self.name, "unpack it first")


def expansion_error(name: str, fix: str) -> UserError:
    return UserError(f"{name} unpacks past the limit of {MAX_EXPANSION} times its size. If it is sound, {fix}.")


class TextFile:
    """A data file read as text, with errors that name the line. Every kind of line end arrives as \\n.

    `encoding` is `data.encoding`. That key covers every file of a run, so it is not applied to a file that has a
    byte-order mark or is plainly UTF-8, which it would garble without any error.
    """

    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self.name = file, file.name
        self._encoding: str = json.detect_encoding(file.head())
        if encoding and self._encoding == "utf-8" and not self._is_utf8_beyond_ascii():
            self._encoding = encoding

    def head(self) -> str:
        """Returns the start of the text without its leading space, to tell the format by."""
        with self._open(errors="replace") as stream:
            return stream.read(1 << 16).lstrip()

    def read(self) -> str:
        """Returns the whole text."""
        with self._open() as stream:
            return self._checked(stream.read, line=1)

    def lines(self, max_size: int = MAX_ROW_SIZE) -> Iterator[tuple[int, str]]:
        """Yields each line with its number, counted from 1."""
        with self._open() as stream:
            number = 1
            while line := self._checked(lambda: stream.readline(max_size + 1), number):
                if len(line) > max_size:
                    raise too_large_error(f"{self.name}, line {number}")
                yield number, line.removeprefix("\ufeff")  # joined files have byte-order marks in the middle
                number += 1

    @contextmanager
    def _open(self, errors: str = "strict") -> Iterator[IO[str]]:
        with self.file.open() as stream, io.TextIOWrapper(stream, self._encoding, errors) as text:
            yield text

    def _is_utf8_beyond_ascii(self) -> bool:
        with self._open() as stream:
            try:
                is_ascii = [chunk.isascii() for chunk in iter(lambda: stream.read(1 << 20), "")]
            except UnicodeDecodeError:
                return False
        return not all(is_ascii)

    def _checked(self, read: Callable[[], str], line: int) -> str:
        """Returns the text that `read` gives, which starts at `line`, or names the line where it isn't valid text."""
        try:
            text = read()
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise UserError(
                f"{self.name}, line {line}: this isn't {self._encoding_name}. Save the file as UTF-8, or name its "
                "encoding: Windows and Excel write data.encoding=cp1252 in western Europe and the Americas."
            ) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UserError(
                f"{self.name}, line {line}: this has NUL bytes, so it is damaged or isn't {self._encoding_name}. "
                "Save it as UTF-8."
            )
        return text

    @property
    def _encoding_name(self) -> str:
        return self._encoding.upper().removesuffix("-SIG")
