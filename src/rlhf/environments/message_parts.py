"""Converts between the parts in which users' code gives and takes messages, and texts that carry their images."""

import copy
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image

from rlhf.environments.runner import call_user_code
from rlhf.errors import UserError, first_line
from rlhf.images import sources
from rlhf.images.data_urls import data_url
from rlhf.images.illustrated import Part, images_in, joined, parts_of
from rlhf.images.image import Image
from rlhf.images.markers import with_texts
from rlhf.images.processor import Processor
from rlhf.types import Chat

_FORMS = (
    'Give text, or a list of {"role": text, "content": text} messages. '
    "In place of a text, give a PIL image or a list of texts and images."
)


def in_openai_parts(content: str | Chat) -> Any:
    """Returns a text or a chat in which each text that has images is a list of parts, as OpenAI's API takes them."""

    def written(part: Part) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": data_url(part)}}

    return with_texts(content, lambda text: list(map(written, parts_of(text))) if images_in(text) else text)


def has_messages(given: object) -> bool:
    """Tells a list of messages from a text, an image or a list of parts."""
    return isinstance(given, list) and any(isinstance(each, dict) and "role" in each for each in given)


def _text_of(part: object) -> str | None:
    if isinstance(part, dict) and part.get("type") in ("text", "input_text"):
        part = part.get("text")
    return part if isinstance(part, str) else None


def _is_image(part: object) -> bool:
    return isinstance(part, PIL.Image.Image | bytes | Path) or sources.is_image_part(part)


def _listed(content: object) -> list[Any]:
    return content if isinstance(content, list) else [content]


@dataclass(frozen=True)
class PartsReader:
    """Reads what an environment or an agent shows to the model. Without a `processor`, it refuses any image."""

    processor: Processor | None
    max_pixels: int | None
    allows_urls: bool

    async def __call__(self, given: Any, origin: str, giver: str, known: Iterable[Image]) -> str | Chat:
        """Returns a copy of `given`, which its owner may go on to change, as one text or as a chat of texts.

        `giver` says in errors who gave what. An image that is among the `known` ones isn't decoded again.
        """
        is_chat = has_messages(given)
        messages = given if is_chat else [{"role": "user", "content": given}]
        if (isinstance(given, list) and not given) or not all(map(_is_message, messages)):
            raise UserError(f"{origin}: {giver} {given!r:.80}. {_FORMS}")
        try:
            messages = copy.deepcopy(messages)  # which loads a picture that is still in its file
            images = [part for each in messages for part in _listed(each["content"]) if _is_image(part)]
            loaded = iter(await self._measured(images, origin, known) if images else ())
        except UserError as error:
            raise UserError(f"{origin}: {giver} with an image, but {error}") from error
        except (OSError, ValueError) as error:
            raise UserError(f"{origin}: {giver} with an image that can't be read: {first_line(error)}") from error

        def as_text(content: Any) -> str:
            parts = list[Part]()
            for text in map(_text_of, _listed(content)):
                follows_text = parts and isinstance(parts[-1], str)
                parts.append(next(loaded) if text is None else f"\n{text}" if follows_text else text)
            return content if isinstance(content, str) else joined(parts)

        chat = [each | {"content": as_text(each["content"])} for each in messages]
        return chat if is_chat else chat[0]["content"]

    async def _measured(self, given: list[Any], origin: str, known: Iterable[Image]) -> list[Image]:
        """Fetches and decodes in a thread, so that other episodes go on. The processor isn't safe to use there."""
        if self.processor is None:
            raise UserError("the model sees no images in this run. If it has a vision tower, set model.vision=true.")
        load = partial(self._load, origin, {image.digest: image for image in known})
        return list(map(self.processor.measured, await call_user_code(lambda: list(map(load, given)))))

    def _load(self, origin: str, known: dict[str, Image], given: Any) -> Image:
        """Reads a file at once, since an environment may write its next observation over it."""
        source = sources.source_of(given)
        if isinstance(source, PIL.Image.Image):
            return Image.of_picture(source, origin, self.max_pixels)
        if path := sources.path_of(str(source) if isinstance(source, Path) else source, Path()):
            if not path.is_file():
                raise UserError(f"there is no file {path!s:.300}. A relative path starts at the working directory.")
            data, name = sources.read_file(path), str(path)
        else:
            data = sources.read_inline(given if source is None else source, self.allows_urls)
            name = sources.name_of(source) if sources.is_web_url(source) else "the one in the message"
        return known.get(hashlib.sha256(data).hexdigest()) or Image.of_bytes(data, origin, name, self.max_pixels)


def _is_message(given: object) -> bool:
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        return False
    return all(_text_of(part) is not None or _is_image(part) for part in _listed(given.get("content")))
