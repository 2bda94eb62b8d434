"""Gives a reward function the images of its responses, as Pillow's pictures."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import PIL.Image

from rlhf.images.image import Image
from rlhf.types import Prompt, Response

PICTURE_NAMES = ("images", "image")


class Pictures:
    """Decodes each image once, for all the responses that show it."""

    def __init__(self) -> None:
        self._decoded: dict[tuple[Image, str | None], PIL.Image.Image] = {}

    def named(self, name: str, response: Response) -> Any:
        """Returns all of a response's pictures for `images`, and for `image` that column with pictures for paths."""
        return list(map(self._open, response.images)) if name == "images" else self._in_column(name, response.prompt)

    def _in_column(self, name: str, prompt: Prompt) -> Any:
        """A cell's entries are the prompt's images in order, unless the chat's parts hold others."""
        by_path, cell, left = {each.path: each for each in prompt.images}, prompt.columns.get(name), list(prompt.images)

        def picture(given: Any) -> Any:
            if not (given and left):
                return given
            return self._open(by_path.get(str(given), left.pop(0)))

        return list(map(picture, cell)) if isinstance(cell, list) else picture(cell)

    def _open(self, image: Image) -> PIL.Image.Image:
        if (key := (image, image.path)) not in self._decoded:
            self._decoded[key] = image.open()
            vars(self._decoded[key])["filename"] = image.path or ""  # as `PIL.Image.open` sets it
        return self._decoded[key]


class LazyList(Sequence[Any]):
    """A list that is made when it is first read, since most functions that take `**kwargs` never look at an image."""

    def __init__(self, make: Callable[[], list[Any]]) -> None:
        self._make = make

    @cached_property
    def _items(self) -> list[Any]:
        return self._make()

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)
