"""Writes files and folders so that a crash leaves either the old one or the whole new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(path.name + PARTIAL)
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)


def link(path: Path, target: str) -> None:
    draft = path.with_name(path.name + PARTIAL)
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    try:
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Renamed first, so that no half-deleted folder bears the name."""
    doomed = folder.with_name(f"{folder.name}.old{PARTIAL}")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def draft_of(path: Path) -> Path:
    """An empty folder that `publish` turns into `path`."""
    draft = path.with_name(path.name + PARTIAL)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def publish(draft: Path, path: Path) -> None:
    for written in [*draft.rglob("*"), draft]:
        sync(written)
    if path.exists():
        remove(path)
    draft.rename(path)
    sync(path.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft that becomes `path` if the block succeeds."""
    draft = draft_of(path)
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    publish(draft, path)
