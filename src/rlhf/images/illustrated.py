"""A text that carries its images, for the messages of an episode.

Such a text may come from anywhere, and spell `<image>` or a marker. So nothing in its characters can say where its
images are, and it keeps them beside the characters instead.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, Self
from uuid import uuid4

from rlhf.images.image import Image
from rlhf.images.markers import TAG, with_texts

Part = str | Image
_Chat = list[dict[str, Any]]


class Illustrated(str):
    """Reads as a text with `<image>` for each image. `parts` are its texts and its images, in order."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Self:
        """Joins neighbouring texts, so that each is tokenised whole."""
        runs = groupby((part for part in parts if part != ""), lambda part: isinstance(part, str))
        kept = tuple(part for is_text, run in runs for part in (["".join(map(str, run))] if is_text else run))
        text = cls("".join(part if isinstance(part, str) else TAG for part in kept))
        text.parts = kept
        return text


def parts_of(text: str) -> tuple[Part, ...]:
    return text.parts if isinstance(text, Illustrated) else (text,)


def joined(parts: Iterable[Part]) -> str:
    """Returns texts and images as one text, which is a plain `str` if there is no image."""
    text = Illustrated.of(parts)
    return text if images_in(text) else str(text)


def images_in(content: str | _Chat) -> list[Image]:
    texts = [content] if isinstance(content, str) else [message.get("content") or "" for message in content]
    return [part for text in texts for part in parts_of(text) if isinstance(part, Image)]


def illustrated(content: str | _Chat, images: Sequence[Image], tag: str = TAG) -> Any:
    """Puts the images in the places of the first tags of a text or a chat."""
    left = list(images)

    def place(text: str) -> str:
        first, *rest = text.split(tag, len(left))
        return joined([first, *(part for following in rest for part in (left.pop(0), following))])

    return with_texts(content, place) if images else content


def keeping_images(rewrite: Callable[[_Chat], _Chat], chat: _Chat) -> _Chat:
    """Applies a function that joins and wraps a chat's texts, and knows nothing of their images."""
    if not (images := {str(image.id): image for image in images_in(chat)}):
        return rewrite(chat)
    fence = uuid4().hex  # which no text can have guessed

    def hide(text: str) -> str:
        parts = (part if isinstance(part, str) else f"{fence}{part.id}{fence}" for part in parts_of(text))
        return "".join(parts) if images_in(text) else text

    def restore(text: str) -> str:
        pieces = enumerate(text.split(fence))
        return joined(images[piece] if place % 2 else piece for place, piece in pieces) if fence in text else text

    restored: _Chat = with_texts(rewrite(with_texts(chat, hide)), restore)
    return restored
