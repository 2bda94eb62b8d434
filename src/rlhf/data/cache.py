"""Caches each data source's tokenised rows on disk, so that a node tokenises a source once for all ranks and runs."""

import functools
import hashlib
import itertools
import json
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import IO, Any, Generic
from uuid import uuid4

import pyarrow as pa
import transformers
from filelock import FileLock

from rlhf.cache_folder import default_cache_folder
from rlhf.data.columns import Columns
from rlhf.data.image_rows import ImageReader, file_states
from rlhf.data.preprocessing import ChunkPreprocessor, preprocess
from rlhf.data.records import Records, write_records
from rlhf.data.row_report import RowReport
from rlhf.data.settings import ColumnSettings, DataSettings
from rlhf.data.shapes.base import RowConverter, Shape
from rlhf.data.sources import DataSource, Row
from rlhf.errors import UserError, first_line
from rlhf.protocols import Progress
from rlhf.types import T

log = logging.getLogger(__name__)

# The other `data` keys choose sources or rows, or reach the cache's key through the shape.
_KEYS_THAT_CHANGE_TOKENS = {"step_marker", "input_template", "system_prompt", "overlong"}
_KEYS_OF_IMAGES = {"allow_image_urls", "max_image_pixels"}
_ABANDONED_SECONDS = 3600
_ROWS_PER_IMAGE = 4  # as which a row with images counts, when the number of processes is chosen
_LISTING = ".images"


@dataclass(frozen=True)
class CachedSource(Generic[T]):
    """One data source, converted to one shape, and the cache file that holds the result.

    Only the first `max_rows` rows are read. With `is_strict`, a single bad row is an error, whatever
    `data.max_bad_share` says.
    """

    source: DataSource
    named: ColumnSettings
    shape: Shape[T]
    progress: Progress
    max_rows: int | None = None
    is_strict: bool = False

    def load(self) -> tuple[Records[T], str]:
        """Returns the records and a fingerprint of their rows, tokenising the source first if it isn't cached.

        The source's warnings are stored with the records, so every run logs them.
        """
        folder, key = cache_folder(self.shape.settings), self.source.key
        path = folder / f"{self._key()}.arrow"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if (found := _open_if_sound(path)) is None:
                with FileLock(path.with_suffix(".lock")):
                    if (found := _open_if_sound(path)) is None:
                        self._write(path)
                        found = Records.open(path)
        except OSError as error:
            raise UserError(f"{key}: can't prepare it in {folder}: {first_line(error)}\nSet data.cache_dir.") from error
        records, summary = found
        report = RowReport(summary["report"])
        self._check_bad_share(report, summary["rows"])
        log.info("%s: %d rows of %s, with %s.", key, summary["rows"], self.source.location, summary["columns"])
        for warning in summary["warnings"]:
            log.warning("%s: %s", key, warning)
        report.log_summary(key, summary["rows"], self.shape.noun, has_rows_left=len(records) > 0)
        return replace(records, dropped=report.dropped), summary["fingerprint"]

    def _key(self) -> str:
        """Returns the cache file's name: a hash of the data, the tokenizer, the settings and the code."""
        shape, form = self.shape, self.shape.form
        options = {field.name: getattr(shape, field.name) for field in fields(shape)}
        options |= {
            "form": form and form.digest,
            "settings": shape.settings.model_dump(include=_KEYS_THAT_CHANGE_TOKENS | _KEYS_OF_IMAGES),
            # Equal files in two folders may name different images.
            "folder": self._reads_images and Path(self.source.location).expanduser().absolute(),
        }
        source = self.source.location, self.source.digest(), self.named.model_dump(), self.max_rows
        return hashlib.sha256(repr((_code_digest(), type(shape).__name__, options, source)).encode()).hexdigest()[:32]

    @property
    def _reads_images(self) -> bool:
        """Whether the model is shown images, or there is no model and they are for the rewards."""
        return self.shape.takes_images and (self.shape.form is None or self.shape.form.processor is not None)

    def _converter(self, columns: Columns) -> RowConverter[T]:
        shape = self.shape
        if not self._reads_images:
            return shape.converter(columns)
        processor = shape.form.processor if shape.form else None
        return ImageReader.of(columns, shape.converter, processor, shape.settings, image_folder(shape.settings))

    def _rows(self) -> Iterator[Row]:
        return itertools.islice(self.source.rows(), self.max_rows)

    def _check_bad_share(self, report: RowReport, rows: int) -> None:
        report.check_bad_share(self.source.key, rows, None if self.is_strict else self.shape.settings.max_bad_share)

    def _write(self, path: Path) -> None:
        """Reads the source twice, first to find its columns and then to tokenise it, and writes the cache file."""
        _remove_abandoned(path.parent)
        columns = Columns(self.source, self._rows(), self.named)
        if not columns.names and columns.first_fault:
            raise UserError(columns.first_fault)
        preprocessor, form = ChunkPreprocessor(self._converter(columns), columns.names), self.shape.form
        report, kept, content = RowReport(), 0, hashlib.sha256(repr(form and form.template).encode())
        summary: dict[str, Any] = {}
        states, work = hashlib.sha256(), columns.rows * (_ROWS_PER_IMAGE if "images" in columns.taken else 1)
        with (
            write_records(path, summary) as writer,
            _listing_files(path) as listing,
            self.progress.phase(f"tokenising {self.source.key}", columns.rows) as advance,
            closing(preprocess(self._rows(), work, preprocessor, self.shape.settings.processes)) as chunks,
        ):
            for chunk in chunks:
                writer.write_batch(chunk.batch)
                report.merge(chunk.report)
                self._check_bad_share(report, columns.rows)
                content.update(chunk.content)
                listing.writelines(f"{json.dumps(file)}\n" for file in chunk.files)
                states.update(b"".join(file_states(chunk.files)))
                kept += chunk.kept
                advance(chunk.rows)
            summary |= {
                "rows": columns.rows,
                "columns": columns.describe(),
                "warnings": columns.warnings + columns.unread_warnings(),
                "files": states.hexdigest(),
                "report": report.entries,
                "fingerprint": f"{kept} rows, sha256 {content.hexdigest()[:16]}",
            }


def cache_folder(settings: DataSettings) -> Path:
    """Returns the cache's folder: `data.cache_dir`, or else `$RLHF_CACHE_DIR`, or else `~/.cache/rlhf`."""
    return Path(settings.cache_dir).expanduser() if settings.cache_dir else default_cache_folder()


def image_folder(settings: DataSettings) -> Path:
    """Returns the folder for images that have no file of their own."""
    return cache_folder(settings) / "images"


def _remove_abandoned(folder: Path) -> None:
    """Deletes the old half-written files that killed runs left behind.

    A recent one is kept, since another node may be writing it: on some shared file systems a lock holds only within one
    node.
    """
    for draft in folder.glob(f"{'[0-9a-f]' * 32}.*.partial"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


@contextmanager
def _listing_files(path: Path) -> Iterator[IO[str]]:
    """Opens the list of the image files that a cache file's rows name. It appears only once it is complete."""
    draft = path.with_suffix(f".{uuid4().hex}.partial")
    try:
        with draft.open("w", encoding="ascii") as listing:
            yield listing
        if draft.stat().st_size:
            draft.replace(path.with_suffix(_LISTING))
    finally:
        draft.unlink(missing_ok=True)


def _open_if_sound(path: Path) -> tuple[Records[Any], dict[str, Any]] | None:
    """Opens a cache file, or returns None if it is missing or damaged, or if an image has changed since."""
    with suppress(OSError, ValueError, LookupError, TypeError, pa.ArrowException):
        (records, summary), states = Records[Any].open(path), hashlib.sha256()
        if summary["files"] != states.hexdigest():
            with path.with_suffix(_LISTING).open(encoding="ascii") as listing:
                for state in file_states(map(json.loads, listing)):
                    states.update(state)
        return (records, summary) if summary["files"] == states.hexdigest() else None
    return None


@functools.cache
def _code_digest() -> str:
    """Returns a hash of the code that turns rows into records, so that a change to it empties the cache."""
    here = Path(__file__).parent
    files = [*sorted(here.rglob("*.py")), *sorted(here.with_name("images").glob("*.py")), here.with_name("types.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() + transformers.__version__
