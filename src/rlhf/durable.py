"""Writes files and folders so that a crash leaves either the old one or the whole new one, and explains failures."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlhf.errors import UserError, first_line

PARTIAL = ".partial"
# safetensors and tokenizers give the system's error only as text, in Rust's words, and shutil.copytree in Python's.
_ERROR_NUMBER = re.compile(r"(?:\[Errno|\(os error) (\d+)")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal of a write at or under `path` into a message that names the file and the cause."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (found := _ERROR_NUMBER.search(str(error))):
            raise
        number, file = int(found[1]), getattr(error, "filename", None)
        where = f" at {file}" if file and Path(file).absolute() != path.absolute() else ""
        fix = "Make room" if number in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        raise UserError(
            f"Can't write {path}: {os.strerror(number)}{where}.\n{fix}, then run the same command again."
        ) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failed read into a message that doesn't blame the file, since a network or a disk may recover."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Can't read {error.filename or path}: {error.strerror or first_line(error)}.\n"
            "That needn't mean that it is damaged. Once it can be read, run the same command again."
        ) from error


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Replaces a file atomically."""
    draft = path.with_name(path.name + PARTIAL)
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def link(path: Path, target: str) -> None:
    """Creates or replaces a symbolic link atomically."""
    draft = path.with_name(path.name + PARTIAL)
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    try:
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a crash leaves no half-deleted folder under its name."""
    renamed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    shutil.rmtree(renamed, ignore_errors=True)
    shutil.rmtree(folder.rename(renamed))


def draft_of(path: Path) -> Path:
    """Makes an empty folder beside `path`, to be filled and then given to `publish`."""
    draft = path.with_name(path.name + PARTIAL)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def publish(draft: Path, path: Path) -> None:
    """Syncs a finished draft to the disk, and moves it to `path` in place of any folder that is there."""
    for written in [*draft.rglob("*"), draft]:
        sync(written)
    if path.exists():
        remove(path)
    draft.rename(path)
    sync(path.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft that becomes `path` if the block succeeds."""
    with writing(path):
        draft = draft_of(path)
        try:
            yield draft
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        publish(draft, path)
