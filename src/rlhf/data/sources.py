"""Reads rows from a JSONL file, the Hub or a generated task."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.data.generated import TASKS
from rlhf.errors import UserError, first_line, missing_file

_GENERATED = "generated:"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt|gz|zst)", re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    origin: str
    values: dict[str, Any]


@dataclass(frozen=True)
class DataSource:
    key: str  # the setting that names it, for messages
    location: str
    subset: str | None
    split: str | None
    default_split: str

    def read(self) -> list[Row]:
        rows = list(self._rows())
        if not rows:
            raise UserError(f"{self.key}: {self.location} has no rows.")
        return rows

    def _rows(self) -> Iterator[Row]:
        if self.location.startswith(_GENERATED):
            return self._generated(self.location.removeprefix(_GENERATED))
        path = Path(self.location).expanduser()
        if path.is_dir():
            return self._from_datasets(str(path))
        if path.exists():
            if self.subset or self.split:
                raise UserError(f"{self.key}: {path} is one file, with no subsets or splits. Set those keys to null.")
            return self._jsonl(path)
        if _HUB_NAME.fullmatch(self.location) and not _FILE_NAME.fullmatch(self.location):
            return self._from_datasets(self.location)
        raise missing_file(self.key, path)

    def _generated(self, task: str) -> Iterator[Row]:
        if task not in TASKS:
            raise UserError(f"{self.key}: there is no generated task {task}. There are {', '.join(TASKS)}.")
        splits, split = TASKS[task](), self.split or self.default_split
        if split not in splits:
            raise UserError(f"{self.key}: {self.location} has no split {split}. It has {', '.join(splits)}.")
        return (Row(f"{self.location} ({split}), row {n}", values) for n, values in enumerate(splits[split], 1))

    def _from_datasets(self, name: str) -> Iterator[Row]:
        import datasets  # slow to import, and files don't need it

        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        split = self.split or self.default_split
        try:
            table = datasets.load_dataset(name, self.subset, split=split)
        except Exception as error:  # datasets, the Hub client and Arrow share no base class
            raise UserError(
                f"{self.key}: can't load {name} as a Hub data set: {first_line(error.__cause__ or error)}\n"
                f"Check its name, subset and split, or give a JSONL file (relative paths start at {Path.cwd()})."
            ) from error
        return (Row(f"{name} ({split}), row {n}", values) for n, values in enumerate(table, 1))

    # Not through datasets: Arrow refuses a column of mixed types, pads objects with nulls and forgets line numbers.
    def _jsonl(self, path: Path) -> Iterator[Row]:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        try:
            with path.open(encoding=encoding, errors="surrogateescape") as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip():
                        yield _parse(f"{path}, line {number}", line)
        except UnicodeError as error:
            raise UserError(f"{self.key}: {path} isn't whole {encoding} text. Save it as UTF-8.") from error


def _parse(origin: str, line: str) -> Row:
    wanted = "A data file must be JSONL: UTF-8 text with one JSON object on each line."
    if _UNDECODED.search(line):
        raise UserError(f"{origin}: this isn't UTF-8. {wanted}")
    try:
        values = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(f"{origin}, column {error.pos + 1}: invalid JSON ({error.msg}). {wanted}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin}: {first_line(error)}. {wanted}") from error
    if not isinstance(values, dict):
        raise UserError(f"{origin}: this is a {type(values).__name__}, not an object. {wanted}")
    return Row(origin, values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(values, key=keys.count)!r} appears twice")
    return values
