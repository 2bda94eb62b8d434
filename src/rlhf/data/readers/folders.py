"""Finds the files of one split in a folder."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from rlhf.data.readers.formats import is_mds_index, suffix_of
from rlhf.errors import UserError

log = logging.getLogger(__name__)

_CARD_WITH_SUBSETS = re.compile(r"\s*---.*?^configs:", re.DOTALL | re.MULTILINE)
T = TypeVar("T")


def choose_split(splits: Mapping[str, T], split: str, location: str) -> T:
    """Returns the named split, or raises an error that lists those that `location` has."""
    if split not in splits:
        raise UserError(
            f"{location} has no split {split}. It has {', '.join(map(str, splits))}. "
            "Choose with data.split, or for data.eval with data.eval_split."
        )
    return splits[split]


def builder_files(builder: Any, split: str, location: str) -> list[str]:
    """Returns the files that a `datasets` builder would read for a split."""
    if getattr(builder.config, "field", None) or getattr(builder.config, "sample_by", "line") != "line":
        raise UserError(f"{location}: its card sets field or sample_by. Load it with datasets, and save_to_disk.")
    return list(choose_split(builder.config.data_files, split, location))


def folder_files(folder: Path, subset: str | None, split: str | None, default_split: str) -> list[Path]:
    """Returns a split's files, going by the folder's data set card, its saved data sets or its file names."""
    card = folder / "README.md"
    if card.is_file() and _CARD_WITH_SUBSETS.match(card.read_text("utf-8", "replace")):
        import datasets  # slow to import, and files don't need it

        builder = datasets.load_dataset_builder(str(folder.resolve()), subset)
        return list(map(Path, builder_files(builder, split or default_split, str(folder))))
    inner = {path.name: path for path in sorted(folder.iterdir()) if path.is_dir() and not path.name.startswith(".")}
    if subset:
        if subset not in inner:
            raise UserError(f"{folder} has no subset {subset}. Its folders are: {', '.join(inner) or 'none'}.")
        return folder_files(inner[subset], None, split, default_split)
    if (saved := _saved_dataset_files(folder)) is not None:
        if split:
            raise UserError(f"{folder} is one data set, with no subsets or splits. Set those keys to null.")
        return saved
    if splits := {name: files for name, path in inner.items() if (files := _saved_dataset_files(path)) is not None}:
        return choose_split(splits, split or default_split, str(folder))
    return _files_by_name(folder, split, default_split)


def _saved_dataset_files(folder: Path) -> list[Path] | None:
    """Returns the files of the data set that `MDSWriter` or `save_to_disk` wrote in this folder, or None."""
    if is_mds_index(folder / "index.json"):
        return [folder / "index.json"]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return [folder / entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    return None


def _is_data(name: str) -> bool:
    """Tells whether a file in a folder is to be read.

    Excel keeps a lock file, named ~$..., beside an open workbook. A bzip2 or xz archive often lies beside what it was
    unpacked to, and is read only when it is given by its own path.
    """
    return suffix_of(name) is not None and not name.startswith("~$") and not name.lower().endswith((".bz2", ".xz"))


def _files_by_name(folder: Path, split: str | None, default_split: str) -> list[Path]:
    """Returns a split's files by the Hub's rules for file names, such as train.csv or test/a.csv.

    A `datasets` builder isn't used, because it keeps only the files of the commonest format.
    """
    from datasets.data_files import DEFAULT_PATTERNS_ALL, DataFilesList, get_data_patterns

    base = folder.resolve()

    def matching(patterns: list[str]) -> list[Path]:
        found = DataFilesList.from_patterns(patterns, str(base))
        return [folder / Path(name).relative_to(base) for name in sorted(set(found)) if _is_data(Path(name).name)]

    try:
        every, patterns = matching(["**"]), get_data_patterns(str(base))
    except FileNotFoundError:
        every = []
    if not every:
        raise UserError(f"{folder} has no data files: JSONL, JSON, CSV, TSV, Parquet, Arrow, Excel or text.")
    # Beside data in another format, a text file is a licence or a note, and a workbook is what it was exported from.
    exported = {path for path in every if suffix_of(path.name) != "xlsx"} or set(every)
    wanted = {path for path in exported if suffix_of(path.name) != "txt"} or exported
    splits = {str(name): [path for path in matching(each) if path in wanted] for name, each in patterns.items()}
    if patterns == DEFAULT_PATTERNS_ALL or not any(splits.values()):
        splits = {"train" if split else default_split: sorted(wanted)}
    if left := sorted(set(every).difference(*splits.values())):
        log.warning("%s: %d files are in no split and aren't read, the first %s.", folder, len(left), left[0])
    return choose_split(splits, split or default_split, str(folder))
