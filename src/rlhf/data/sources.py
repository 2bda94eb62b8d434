"""Turns a location into rows: a file, a glob, a folder, the Hub, ModelScope, a generated task or an environment."""

import glob
import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from rlhf.data.column_names import MAIN_NAMES, plain_name
from rlhf.data.generated import TASKS
from rlhf.data.readers.files import File
from rlhf.data.readers.folders import choose_split, folder_files
from rlhf.data.readers.formats import is_mds_index, read_file, suffix_of
from rlhf.data.readers.hubs import hub_files
from rlhf.data.readers.rows import ReadOptions, Row, no_splits_error
from rlhf.errors import UserError, first_line, missing_file
from rlhf.modelscope import MODELSCOPE, modelscope_folder

__all__ = ["OF_ENVIRONMENT", "DataSource", "HasRows", "Row"]

OF_ENVIRONMENT = "environment:"
_GENERATED = "generated:"
_WITH_SPLITS = ("xlsx", "json", "jsonl", "ndjson")  # a workbook has sheets, and a JSON object may hold several lists
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_OTHER_FILE = re.compile(r".*\.(gz|zst|zip|xls[bm]?|ods|pkl)", re.IGNORECASE)


@runtime_checkable
class HasRows(Protocol):
    """The settings of an environment with data of its own, which `environment:train` and `environment:eval` name."""

    def rows(self, split: str) -> Sequence[dict[str, Any]]:
        """Returns the rows of `train` or `eval`. There may be none to evaluate on."""


@dataclass(frozen=True)
class DataSource:
    """One place that rows come from, with the settings that say how to read it."""

    key: str  # the setting that names it, for messages
    location: str
    subset: str | None
    split: str | None
    default_split: str
    revision: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: tuple[str, ...] | None = None
    named_columns: tuple[str, ...] = ()  # those that data.columns names for a prompt, chat, text or chosen reply
    environment: object = field(default=None, compare=False)  # the settings of the run's environment

    def rows(self) -> Iterator[Row]:
        """Yields the rows one at a time, from the start at each call."""
        rows = self._stored() if (made := self._made()) is None else made
        if (first := next(rows, None)) is None:
            raise UserError(f"{self.key}: {self.location} has no rows.")
        yield first
        yield from rows

    def digest(self) -> str:
        """Returns a hash that changes whenever the rows would, without parsing any file."""
        described = tuple(getattr(self, each.name) for each in fields(self)[1:] if each.compare)
        digest = hashlib.sha256(repr(described).encode())
        if (made := self._made()) is not None:
            digest.update(repr(list(made)).encode())
            return digest.hexdigest()
        for file in self._files():
            with self._naming_errors(file.name):
                for part in [file, *_shards(file)]:
                    with part.path.open("rb") as stream:
                        contents = part.version or hashlib.file_digest(stream, "sha256").hexdigest()
                    digest.update(repr((part.name, contents)).encode())
        return digest.hexdigest()

    def _made(self) -> Iterator[Row] | None:
        """Returns the rows of a source that code makes, or None for one that is stored in files."""
        if self.location.startswith(OF_ENVIRONMENT):
            return self._of_environment()
        return self._generated() if self.location.startswith(_GENERATED) else None

    def _of_environment(self) -> Iterator[Row]:
        split = self.location.removeprefix(OF_ENVIRONMENT)
        if not isinstance(self.environment, HasRows):
            raise UserError(
                f"{self.key}: {self.location} needs an environment with data of its own. "
                "Add environment=verifiers or environment=openenv, or give other data."
            )
        if split not in ("train", "eval"):
            raise UserError(f"{self.key}: there is no {self.location}. Give environment:train or environment:eval.")
        return (Row(f"{self.location}, row {n}", values) for n, values in enumerate(self.environment.rows(split), 1))

    def _generated(self) -> Iterator[Row]:
        task, split = self.location.removeprefix(_GENERATED), self.split or self.default_split
        if task not in TASKS:
            raise UserError(f"{self.key}: there is no generated task {task}. There are {', '.join(TASKS)}.")
        rows = choose_split(TASKS[task](), split, f"{self.key}: {self.location}")
        return (Row(f"{self.location} ({split}), row {n}", values) for n, values in enumerate(rows, 1))

    def _stored(self) -> Iterator[Row]:
        """Checks the settings for reading text, and yields the rows of each file in turn."""
        delimiter = {r"\t": "\t", "tab": "\t"}.get(self.delimiter or "", self.delimiter)
        if delimiter and (len(delimiter) > 1 or delimiter in '"\r\n'):
            raise UserError(f"data.delimiter: {delimiter!r} can't part cells. Give one character, or tab.")
        if self.header and not all(name.strip() for name in self.header):
            raise UserError("data.header has an empty name. Name every column.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError as error:
            raise UserError(f"data.encoding: {self.encoding} is unknown. Give one such as cp1252 or gbk.") from error
        main_columns = frozenset(map(plain_name, (*MAIN_NAMES, *self.named_columns)))
        for file in self._files():
            # Among the files of a folder or a hub, the split has done its work by choosing them.
            split = self.split if file.path == Path(self.location).expanduser() else None
            usual_split = self.split or self.default_split
            options = ReadOptions(self.encoding, delimiter, self.header, split, usual_split, main_columns)
            with self._naming_errors(file.name):
                folder = file.path.absolute().parent
                yield from (replace(row, folder=folder) for row in read_file(file, options))

    def _files(self) -> list[File]:
        """Returns the source's files, downloading them first if it is on a hub."""
        with self._naming_errors(self.location, "Check the path, and the subset if it has any."):
            path = Path(self.location).expanduser()
            if self.location.startswith(MODELSCOPE):
                path = modelscope_folder(self.location, "dataset", self.revision)
            elif not path.exists() and self._is_hub_name():
                return hub_files(self.location, self.subset, self.split or self.default_split, self.revision)
            is_folder = path.is_dir()
            paths = folder_files(path, self.subset, self.split, self.default_split) if is_folder else _matches(path)
        for each in paths or ([] if is_folder else [path]):
            if not each.exists():
                raise missing_file(self.key, each)
            if not each.is_file():
                raise UserError(f"{self.key}: {each} is a pipe or a device, but data is read twice. Save it to a file.")
        if not path.exists() and (self.subset or self.split):
            raise no_splits_error(f"{self.key}: {path}", "names files")
        if not is_folder and self.subset:
            fix = "A workbook's sheet, or a list in a JSON object, is chosen as a split."
            raise UserError(f"{self.key}: {path} is one file, with no subsets. Set that key to null. {fix}")
        if not is_folder and self.split and (suffix_of(path.name) not in _WITH_SPLITS or is_mds_index(path)):
            raise no_splits_error(f"{self.key}: {path}")
        return [File(each, str(each)) for each in paths]

    def _is_hub_name(self) -> bool:
        name = self.location
        return bool(_HUB_NAME.fullmatch(name)) and not (suffix_of(name) or _OTHER_FILE.fullmatch(name))

    @contextmanager
    def _naming_errors(self, name: str, fix: str = "If it is damaged or cut short, copy it again.") -> Iterator[None]:
        """Turns any error from reading `name` into a UserError that names the config key and a fix."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.key}: {error}") from error
        except OSError as error:
            reason = f"{error.strerror}." if error.strerror else f"{first_line(error)}\n{fix}"
            raise UserError(f"{self.key}: can't read {error.filename or name}: {reason}") from error
        except Exception as error:  # Arrow, the codecs and datasets share no base class
            raise UserError(f"{self.key}: can't read {name}: {' '.join(str(error).splitlines()[:2])}\n{fix}") from error


def _matches(path: Path) -> list[Path]:
    """Returns the path itself if it exists, or else the files that match it as a glob."""
    if path.exists():
        return [path]
    found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    return sorted({each for each in found if not each.is_dir()})


def _shards(file: File) -> list[File]:
    """Returns the shards of an MDS index, and nothing for any other file."""
    if not is_mds_index(file.path):
        return []
    from rlhf.data.readers.mds import shards

    return [shard for shard, _, _ in shards(file)]
