"""Makes the small copies of images that a report holds."""

import base64
import io
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from rlhf.errors import UserError
from rlhf.images.decoding import decode
from rlhf.images.sources import read_file
from rlhf.redaction import redact

_SIDE = 160  # of the square that a thumbnail fills on the page. It has twice the pixels, for sharp screens.
_MAX_PAGE_BYTES = 2_000_000


class Thumbnail(NamedTuple):
    """One place on the page that shows an image. `number` is that of its data URL."""

    number: int
    name: str
    width: int
    height: int


class Thumbnails:
    """The images of one page. Each is embedded once, however often it is shown."""

    def __init__(self) -> None:
        self.urls: dict[str, int] = {}  # each data URL, and its number
        self._shown: dict[Path, Thumbnail | str] = {}

    def of(self, path: Path) -> Thumbnail | str:
        """Returns the thumbnail of a file, or a short note on why there is none."""
        if path not in self._shown:
            self._shown[path] = self._embed(path, redact(path.name)[-64:])
        return self._shown[path]

    def _embed(self, path: Path, name: str) -> Thumbnail | str:
        if sum(map(len, self.urls)) >= _MAX_PAGE_BYTES:
            return f"[image left out: {name}]"
        try:
            state = path.stat()
        except (OSError, ValueError):
            return f"[image missing: {name}]"
        if (shrunk := _shrunk(path, state.st_size, state.st_mtime_ns)) is None:
            return f"[image unreadable: {name}]"
        url, width, height = shrunk
        return Thumbnail(self.urls.setdefault(url, len(self.urls)), name, width, height)


@lru_cache(256)
def _shrunk(path: Path, *_state: int) -> tuple[str, int, int] | None:
    """Returns a data URL and its size on the page. A refresh reads a file again only if its `_state` has changed.

    The pixels are encoded anew, so nothing else that the file holds can reach the page.
    """
    try:
        picture = decode(read_file(path), path.name)
    except UserError:
        return None
    picture.thumbnail((2 * _SIDE, 2 * _SIDE))
    picture.info.clear()  # Pillow would copy a JPEG's comment
    picture.save(buffer := io.BytesIO(), "JPEG", quality=80)
    width, height = (max(1, round(_SIDE * side / max(picture.size))) for side in picture.size)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}", width, height
