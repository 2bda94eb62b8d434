"""Reads an image's bytes from any of the forms in which data sets and chat APIs give one."""

import base64
import binascii
import io
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from rlhf.errors import UserError, first_line
from rlhf.redaction import redact

MAX_IMAGE_BYTES = 128 << 20
IMAGE_PARTS = ("image", "image_url", "input_image")  # the types of a message's part that is an image
_URL_SECONDS = 30
_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif|p[bgp]m|heic|svg)\s*$", re.IGNORECASE)
_FORMS = 'a path, a data URL or {"bytes": ...}'


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def source_of(given: Any) -> Any:
    """Returns the bytes, path or URL inside an image of `datasets` or an image part, or None if it holds none.

    Parts are those of transformers, OpenAI, Anthropic and MCP.
    """
    if not isinstance(given, dict):
        return given
    if isinstance(encoded := given.get("base64") or given.get("data"), str):
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    inner = (given.get(key) for key in ("bytes", "image", "image_url", "source", "url", "path"))
    return source_of(next((each for each in inner if each is not None), None))


def is_web_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def path_of(source: object, folder: Path) -> Path | None:
    """Returns the file that a source names, starting from `folder`, or None if it holds the image or is on the web."""
    if not isinstance(source, str) or is_web_url(source) or source.startswith("data:"):
        return None
    if source.startswith("file://"):
        source = url2pathname(source.removeprefix("file://").removeprefix("localhost"))
    # pathlib would raise for a name such as ~1.png, or for one that is too long.
    typed, tidied = (folder / os.path.expanduser(each) for each in (source, source.strip().replace("\\", "/")))  # noqa: PTH111
    return (typed if typed == tidied or os.path.exists(typed) else tidied).absolute()  # noqa: PTH110


def may_be_image(given: Any, folder: Path) -> bool:
    """Tells an image, even a missing one, from another value of a column `image`, such as the name of a container."""
    if not isinstance(source := source_of(given), str):
        return isinstance(source, bytes)
    path = path_of(source, folder)
    return path is None or bool(_SUFFIX.search(source)) or os.path.isfile(path)  # noqa: PTH113 (any text is safe here)


def name_of(source: object) -> str:
    """Returns what messages call an image that has no file. A URL's password and query are left out."""
    if not is_web_url(source):
        return "the one that the row holds"
    url = urlsplit(str(source))
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path:.200}"


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            other = "" if _SUFFIX.search(path.name) else " If the column holds no images, set data.columns.images=."
            raise UserError(f"its image is missing ({path!s:.300}). A relative path starts at the data file.{other}")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise _too_large(str(path))
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"its image can't be read ({path!s:.300}: {error.strerror}). Give {_FORMS}.") from error


def read_inline(source: object, allows_urls: bool) -> bytes:
    """Returns the bytes of a source that is no file: bytes themselves, a data URL, or a URL on the web."""
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str) or not (is_web_url(source) or source.startswith("data:")):
        raise UserError(f"its image is of an unknown form ({source!r:.80}). Give {_FORMS}.")
    if is_web_url(source):
        if not allows_urls:
            raise UserError(f"its image is a URL ({name_of(source)}). To fetch it, set data.allow_image_urls=true.")
        return _fetch(source)
    header, _, content = source.partition(",")
    try:
        return base64.b64decode(unquote_to_bytes(content)) if header.endswith(";base64") else unquote_to_bytes(content)
    except binascii.Error as error:
        raise UserError(f"its image is damaged (its data URL: {error}). Encode it again.") from error


def _fetch(url: str) -> bytes:
    import httpx2  # slow to import

    received = io.BytesIO()
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=_URL_SECONDS) as response:
            if response.is_error:
                raise UserError(f"its image can't be fetched ({name_of(url)}: HTTP {response.status_code}).")
            for chunk in response.iter_bytes():
                received.write(chunk)
                if received.tell() > MAX_IMAGE_BYTES:
                    raise _too_large(name_of(url))
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise UserError(f"its image can't be fetched ({name_of(url)}: {redact(first_line(error))}).") from error
    return received.getvalue()


def _too_large(name: str) -> UserError:
    return UserError(f"its image is too large ({name} is over {MAX_IMAGE_BYTES >> 20} MiB). Scale it down.")
