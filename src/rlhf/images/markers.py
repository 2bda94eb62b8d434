"""Marks the places of images in a text, so that prompts and chats stay plain strings until they are tokenised.

Users write `<image>`, and are shown it. In between, each place holds a marker that names its image and gives its size.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from rlhf.errors import UserError
from rlhf.images.image import Image, by_id

TAG = "<image>"
MARKER = re.compile("\ue001(?P<id>-\\d+):(?P<width>\\d+)x(?P<height>\\d+)\ue002")  # between private-use characters

Content = TypeVar("Content", bound=str | list[dict[str, Any]])  # a text or a chat


def marker(image: Image) -> str:
    return f"\ue001{image.id}:{image.size[0]}x{image.size[1]}\ue002"


def _texts(content: str | list[dict[str, Any]]) -> list[str]:
    return [content] if isinstance(content, str) else [message.get("content") or "" for message in content]


def with_texts(content: str | list[dict[str, Any]], change: Callable[[str], Any]) -> Any:
    """Returns a text or a chat with `change` applied to each text in it, in order."""
    if isinstance(content, str):
        return change(content)
    return [each | {"content": change(each["content"])} if each.get("content") else each for each in content]


def with_markers(content: Content, images: Sequence[Image], tag: str = TAG) -> Content:
    """Puts the images in the places of the tags. Without any tag, they go before the first user's text."""
    places, markers = sum(text.count(tag) for text in _texts(content)), map(marker, images)
    if places and places != len(images):
        raise UserError(
            f"its images don't match their places (it has {len(images)} images and {places} of {tag} or image "
            "parts). Give one place for each image, or none."
        )
    if places or not images:
        return cast(Content, with_texts(content, lambda text: re.sub(re.escape(tag), lambda _: next(markers), text)))
    if isinstance(content, str):
        return "".join(markers) + content  # type: ignore[return-value]
    first = next((place for place, message in enumerate(content) if message["role"] == "user"), None)
    if first is None:
        raise UserError(f"it has images, but no user's message to show them in. Mark their places with {TAG}.")
    opened = content[first] | {"content": "".join(markers) + content[first]["content"]}
    return [*content[:first], opened, *content[first + 1 :]]  # type: ignore[return-value]


def with_tags(content: Content, tag: str = TAG) -> Content:
    """Returns a text or a chat as users see it, with a tag in each marker's place."""

    def tagged(text: str) -> str:
        return MARKER.sub(lambda _: tag, text) if MARKER.search(text) else text  # which keeps its class

    return cast(Content, with_texts(content, tagged))


def marked_in(content: str | list[dict[str, Any]], images: Iterable[Image]) -> tuple[Image, ...]:
    """Returns the images whose markers a text or a chat holds, in their order."""
    known = by_id(images)
    found = (int(each["id"]) for text in _texts(content) for each in MARKER.finditer(text))
    return tuple(known[each] for each in found if each in known)


def as_parts(text: str) -> list[dict[str, str]]:
    """Splits a message's text at its markers, into the parts that a multimodal chat template takes."""
    first, *rest = MARKER.split(text)[:: MARKER.groups + 1]
    parts = [{"type": "text", "text": first}]
    for following in rest:
        parts += [{"type": "image"}, {"type": "text", "text": following}]
    return [part for part in parts if part.get("text") != ""] or parts
