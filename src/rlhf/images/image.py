"""An image that a prompt shows, and the token ids that stand for it.

A model's processor gives every image the same placeholder token. In our token ids, each placeholder is replaced by the
image's own `id`, a negative number that comes from a hash of its bytes. Whatever compares token ids, such as packing or
the prefix cache, therefore tells images apart without knowing of them.
"""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import PIL.Image

from rlhf.errors import UserError
from rlhf.images.decoding import decode

HIGHEST_IMAGE_ID = -(1 << 62)


class ImageTokens(NamedTuple):
    """What an image becomes in one model: `count` times its `placeholder` token.

    `grid` has the rows and columns of those tokens, in a model that gives them positions in two dimensions.
    """

    placeholder: int
    count: int  # type: ignore[assignment]
    grid: tuple[int, int] | None


@dataclass(frozen=True)
class Image:
    """An image's identity and size. Its bytes stay in the file at `path` until they are needed.

    An image that has no file, or that was sent from another process, holds its bytes in `data`. `tokens` is None until
    a model's processor has measured it. One with a `fault` couldn't be read, and raises that error if it is asked for.
    """

    digest: str  # the SHA-256 of its bytes
    size: tuple[int, int]  # its width and height, once it is upright
    origin: str = field(compare=False)  # the row that it belongs to, for messages
    path: str | None = field(default=None, compare=False)
    data: bytes | None = field(default=None, compare=False, repr=False)
    tokens: ImageTokens | None = None
    fault: str | None = None

    @classmethod
    def of_bytes(cls, data: bytes, origin: str, name: str, max_pixels: int | None = None) -> Self:
        """Checks that the bytes are a whole image of at most `max_pixels`. `name` is what errors call it."""
        return cls(hashlib.sha256(data).hexdigest(), decode(data, name, max_pixels).size, origin, data=data)

    @classmethod
    def of_picture(cls, picture: PIL.Image.Image, origin: str, max_pixels: int | None = None) -> Self:
        """Stores a picture that is in memory as a PNG."""
        savable = picture if picture.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA") else picture.convert("RGBA")
        savable.save(buffer := io.BytesIO(), "PNG", compress_level=1, exif=picture.getexif())
        return cls.of_bytes(buffer.getvalue(), origin, "a picture", max_pixels)

    @property
    def id(self) -> int:
        """The number that stands for each of this image's placeholder tokens."""
        return HIGHEST_IMAGE_ID - (int(self.digest[:16], 16) >> 2)

    def read(self) -> bytes:
        """Returns the image's bytes, and refuses a file that is no longer what the data was prepared with."""
        if self.fault is not None:
            raise UserError(f"{self.origin}: {self.fault}")
        if self.data is not None:
            return self.data
        assert self.path is not None
        try:
            data = Path(self.path).read_bytes()
        except OSError as error:
            raise UserError(f"{self.origin}: can't read its image {self.path}: {error.strerror}.") from error
        if hashlib.sha256(data).hexdigest() != self.digest:
            raise UserError(f"{self.origin}: its image {self.path} has changed during the run. Put it back.")
        return data

    def open(self) -> PIL.Image.Image:
        """Returns the upright RGB picture that the model is shown."""
        return decode(self.read(), self.path or self.origin)

    def __reduce__(self) -> tuple[Any, ...]:
        """Takes the bytes along, since another process may be on a node that lacks the file."""
        return (self if self.fault else replace(self, data=self.read())).as_stored()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def as_stored(self) -> tuple[Any, ...]:
        """Returns what pickle needs to make this image again, without reading its file."""
        return Image, (self.digest, self.size, self.origin, self.path, self.data, self.tokens, self.fault)


def by_id(images: Iterable[Image]) -> dict[int, Image]:
    return {image.id: image for image in images}


def measured(image: Image) -> ImageTokens:
    """Returns the tokens of an image that is among some token ids, and so has been through a processor."""
    assert image.tokens is not None
    return image.tokens


def with_placeholders(token_ids: Sequence[int], images: Iterable[Image]) -> list[int]:
    """Returns the token ids as the model's processor would give them, with its placeholder for each image's id."""
    placeholders = {image.id: image.tokens.placeholder for image in images if image.tokens}
    return [placeholders[each] if each < 0 else each for each in token_ids]


def shown_in(token_ids: Iterable[int], images: Iterable[Image]) -> list[Image]:
    """Returns the images that these token ids show, in their order. One that is shown twice is there twice."""
    known, shown, left = by_id(images), list[Image](), 0
    for each in token_ids if known else ():
        if each < 0:
            if not left:
                shown.append(known[each])
                left = measured(known[each]).count
            left -= 1
    return shown


def image_columns(images: Sequence[Image]) -> dict[str, list[str | None]]:
    """Returns what images add to a line of samples.jsonl: the paths of their files."""
    return {"images": [image.path for image in images]} if images else {}
