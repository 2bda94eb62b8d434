"""Reads the images of a row, from its `images` column and from the image parts of its chats.

An image in a file stays there. One that the row holds, or that is fetched, is written to the cache's folder, so a
prepared row only ever names files.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from rlhf.data import values
from rlhf.data.column_names import USUAL_NAMES, plain_name
from rlhf.data.columns import Column, Columns
from rlhf.data.conversations import is_chat
from rlhf.data.row_report import RowNotes
from rlhf.data.settings import DataSettings
from rlhf.data.shapes.base import ConvertedRow, RowConverter
from rlhf.data.sources import Row
from rlhf.errors import UserError
from rlhf.images import sources
from rlhf.images.image import Image
from rlhf.images.markers import TAG, marked_in, marker, with_tags
from rlhf.images.processor import Processor
from rlhf.images.store import store_image
from rlhf.types import Example, Prompt, branches_of

_CHAT_FIELDS = ("prompt", "messages", "completion", "chosen", "rejected")


def has_images(rows: Iterable[Row], named: str | None) -> bool:
    """Tells whether any row has an image. `named` is `data.columns.images`."""
    if named is not None:
        return bool(named)
    usual = [name for names in USUAL_NAMES["images"] for name in names.split()]
    return any(
        _may_hold_images(cell, row.folder) if plain_name(str(name)) in usual else _chat_with_images(cell)
        for row in rows
        for name, cell in row.values.items()
    )


def _listed(cell: Any) -> list[Any]:
    return [each for each in (cell if isinstance(cell, list) else [cell]) if not values.is_blank(each)]


def _may_hold_images(cell: Any, folder: Path) -> bool:
    return any(sources.may_be_image(each, folder) for each in _listed(values.parse_nested(cell)))


def _chat_with_images(cell: Any) -> list[dict[str, Any]] | None:
    """Returns the messages in a cell, if any of them has an image part."""
    if not is_chat(chat := values.parse_nested(cell) if isinstance(cell, str) and "image" in cell else cell):
        return None
    messages = chat if isinstance(chat, list) else [chat]
    return messages if any(sources.is_image_part(part) for each in messages for part in _parts(each)) else None


def _parts(message: dict[str, Any]) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else []


def _with_image_parts(chat: list[dict[str, Any]], change: Callable[[Any], Any]) -> list[dict[str, Any]]:
    """Returns the chat with `change` applied to each image part."""
    return [
        each | {"content": [change(part) if sources.is_image_part(part) else part for part in _parts(each)]}
        if _parts(each)
        else each
        for each in chat
    ]


@dataclass(frozen=True)
class ImageReader:
    """Converts rows that may have images, with the help of a shape's converter for their text.

    Without a `processor` no model is shown the images, and only rewards may look at them.
    """

    convert: RowConverter[Any]
    column: Column | None
    chats: list[Column]
    processor: Processor | None
    settings: DataSettings
    store: Path

    @classmethod
    def of(
        cls,
        columns: Columns,
        converter: Callable[[Columns], RowConverter[Any]],
        processor: Processor | None,
        settings: DataSettings,
        store: Path,
    ) -> Self:
        column, convert = columns.find("images"), converter(columns)
        chats = [columns.taken[field] for field in _CHAT_FIELDS if field in columns.taken]
        return cls(convert, column, chats, processor, settings, store)

    @property
    def _is_shown(self) -> bool:
        """Whether the column is known to hold images. If it isn't, rewards get its cells as the data has them."""
        return self.processor is not None or (self.column is not None and self.column.is_named)

    def __call__(self, row: Row, notes: RowNotes) -> ConvertedRow[Any]:
        try:
            return self._with_images(row, notes)
        except UserError as error:
            if self.processor is not None or any(_chat_with_images(column(row)) for column in self.chats):
                raise
            unreadable = Image("0" * 64, (0, 0), row.origin, fault=str(error))
        # Most rewards never look at an image, so its fault waits for one that does.
        records, holdout_key = self.convert(row, notes)
        notes.warn("have an image that no reward could look at", str(unreadable.fault).partition(" (")[0] + ".")
        given = [(_changed(each, partial(replace, images=(unreadable,))), length) for each, length in records]
        return ConvertedRow(given, holdout_key)

    def _with_images(self, row: Row, notes: RowNotes) -> ConvertedRow[Any]:
        read: dict[Any, Image] = {}  # by their sources, since both sides of a pair may hold the same one

        def load(given: Any) -> Image:
            source = sources.source_of(given)
            if (key := source if isinstance(source, str | bytes) else None) not in read:
                read[key] = self._load(given if source is None else source, row, notes)
            return read[key]

        def as_text(part: Any) -> dict[str, str]:
            return {"type": "text", "text": TAG if sources.source_of(part) is None else marker(load(part))}

        def with_path(part: Any) -> dict[str, Any]:
            return {"type": "image"} | ({} if sources.source_of(part) is None else {"image": load(part).path})

        marked = stored = row.values
        listed: tuple[Image, ...] | None = None
        for column in self.chats:
            if chat := _chat_with_images(column(row)):
                marked = _with_cell(marked, column.path, _with_image_parts(chat, as_text))
                stored = _with_cell(stored, column.path, _with_image_parts(chat, with_path))
                listed = ()
        if self.column is not None and (self._is_shown or _may_hold_images(self.column(row), row.folder)):
            in_parts, cell = {image.digest for image in read.values()}, values.parse_nested(self.column(row))
            listed = tuple(map(load, _listed(cell)))
            if self._is_shown:
                paths = [image.path for image in listed]
                stored = _with_cell(
                    stored, self.column.path, paths if isinstance(cell, list) else next(iter(paths), None)
                )
            is_repeated = in_parts and {image.digest for image in listed} <= in_parts
            if is_repeated and not any(TAG in str(column(replace(row, values=marked))) for column in self.chats):
                listed = ()
        records, holdout_key = self.convert(replace(row, values=marked, images=listed), notes)
        images = tuple(read.values())
        notes.image_digests.extend(image.digest for image in images)
        finish = partial(self._finished, images=images, cells=stored)
        return ConvertedRow([(_changed(each, finish), length) for each, length in records], holdout_key)

    def _load(self, source: Any, row: Row, notes: RowNotes) -> Image:
        limit = self.settings.max_image_pixels
        if path := sources.path_of(source, row.folder):
            notes.files.append(str(path))
            image = Image.of_bytes(sources.read_file(path), row.origin, str(path), limit)
        else:
            data = sources.read_inline(source, self.settings.allow_image_urls)
            image = Image.of_bytes(data, row.origin, sources.name_of(source), limit)
            notes.files.append(str(path := store_image(image, self.store)))
        image = replace(image, path=str(path), data=None)
        return image if self.processor is None else self.processor.measured(image)

    def _finished(self, record: Example | Prompt, images: tuple[Image, ...], cells: dict[str, Any]) -> Any:
        """Gives a record its images, and puts tags in the place of the markers that users would see."""
        if isinstance(record, Example):
            if images and min(min(group.sequence(each)) for group in record.groups for each in group.branches) >= 0:
                raise UserError("its images would go unseen. Give it as a chat or a text, within data.max_tokens.")
            for branch in branches_of(record.groups):
                branch.images = images
            return record
        return replace(
            record,
            content=with_tags(record.content),
            text=with_tags(record.text, self.processor.image_token if self.processor else TAG),
            columns={name: cells.get(name) for name in record.columns},
            images=marked_in(record.content, images),
        )


def _changed(record: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to a record, or to the prompt in one that also holds a completion."""
    return (change(record[0]), *record[1:]) if isinstance(record, tuple) else change(record)


def _with_cell(cells: dict[str, Any], path: tuple[str, ...], value: Any) -> dict[str, Any]:
    """Returns a copy of a row's values with another value in one column, which may be nested."""
    name, *rest = path
    return cells | {name: _with_cell(cells.get(name) or {}, tuple(rest), value) if rest else value}


def file_states(paths: Iterable[str]) -> Iterator[bytes]:
    """Yields for each file what changes when it is written, replaced or removed."""
    for path in paths:
        state = None
        with contextlib.suppress(OSError, ValueError):
            found = os.stat(path)  # noqa: PTH116 (a Path takes longer to build than the call)
            state = found.st_size, found.st_mtime_ns, found.st_ctime_ns
        yield repr(state).encode()
