"""Picks a file's reader, by its first bytes and its name."""

import re
from collections.abc import Iterator
from pathlib import Path

from rlhf.data.readers.files import File, TextFile
from rlhf.data.readers.json_files import read_json
from rlhf.data.readers.rows import ReadOptions, Row
from rlhf.data.readers.tables import read_table
from rlhf.errors import UserError

_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|feather|xlsx)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_JSON_LINE = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')
_ZIP = b"PK\x03\x04"
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as .xlsx with none, or as CSV UTF-8",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    **{bytes([0x80, protocol]): "a pickle, which could run code. Save its rows as JSONL" for protocol in range(2, 6)},
}


def suffix_of(name: str) -> str | None:
    """Returns a data file's format suffix, such as "jsonl" for a.jsonl.gz, or None if it has no known one."""
    return found[1].lower() if (found := _SUFFIX.search(name)) else None


def is_mds_index(path: Path) -> bool:
    """Tells whether this is the index.json of a folder of MosaicML's MDS shards."""
    return path.name == "index.json" and path.is_file() and b'"shards"' in File(path, "").head()


def read_file(file: File, options: ReadOptions) -> Iterator[Row]:
    """Returns the rows of a file in any supported format."""
    file.check_unpacked_size()
    start, suffix = file.head(), suffix_of(file.path.name)
    if what := next((what for magic, what in _UNSUPPORTED.items() if start.startswith(magic)), None):
        raise UserError(f"{file.name} is {what}.")
    if start.startswith(_ZIP):
        from rlhf.data.readers.workbooks import read_workbook  # slow to import

        return read_workbook(file, options)
    if is_mds_index(file.path):
        from rlhf.data.readers.mds import read_mds  # NumPy and Arrow load only where they are needed

        return read_mds(file)
    if start.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")) or suffix in ("parquet", "arrow", "feather"):
        from rlhf.data.readers.arrow import read_arrow

        return read_arrow(file)
    text, delimiter, header = TextFile(file, options.encoding), options.delimiter, options.header
    if suffix in ("csv", "tsv") or (suffix in ("txt", "xlsx", None) and (delimiter or header)):
        return read_table(text, "," if suffix == "csv" else "\t", delimiter, header)
    if suffix == "txt" and not _JSON_LINE.match(text.head()):
        lines = ((number, line.removesuffix("\n")) for number, line in text.lines() if line.strip())
        return (Row(f"{file.name}, line {number}", {"text": line}) for number, line in lines)
    if suffix in ("xlsx", None) and text.head()[:1] not in "{[":
        raise UserError(f"{file.name}: its format is unknown. End its name in .jsonl, .json, .csv, .tsv or .txt.")
    return read_json(text, options)
