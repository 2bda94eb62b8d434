"""Wraps a model's own processor, which decides how many tokens an image takes and which pixels the model gets."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image
import transformers

from rlhf.errors import UserError, did_you_mean, first_line
from rlhf.images.image import Image, ImageTokens
from rlhf.images.markers import MARKER

CONFIG_FILES = ("processor_config.json", "preprocessor_config.json")
_SIZES_REMEMBERED = 4096


class Processor:
    """A processor of transformers, for images and text alone. `placeholder` is the id of an image's tokens."""

    def __init__(self, processor: Any, placeholder: int) -> None:
        self._processor = processor
        self.placeholder = placeholder
        self.image_token = str(processor.image_token)  # what a chat template writes for an image
        self.chat_template = processor.chat_template
        self._expansion = lru_cache(_SIZES_REMEMBERED)(self._measure)

    @classmethod
    def load(cls, config: Any, arguments: Mapping[str, Any], changes: Mapping[str, Any]) -> Self:
        """Loads the processor that `arguments` lead `from_pretrained` to, with `changes` to its settings.

        Images are resized by Pillow, so that the pixels are the same whether or not torchvision is installed. The parts
        for video and sound are left out, since they can't load without it.
        """
        if type(config) in transformers.PROCESSOR_MAPPING:
            processor = _without_video_and_sound(transformers.PROCESSOR_MAPPING[type(config)], arguments, changes)
        else:
            processor = transformers.AutoProcessor.from_pretrained(**arguments, **changes)
        if getattr(processor, "image_token", None) is None or getattr(config, "image_token_id", None) is None:
            raise ValueError("it names no token that stands for an image")
        known = {*vars(processor), *vars(type(processor.image_processor))}
        known |= set(processor.image_processor.valid_kwargs.__annotations__)
        if unknown := sorted(changes.keys() - known):
            raise UserError(
                f"model.processor_kwargs: this model's processor has no {unknown[0]}.{did_you_mean(unknown[0], known)}"
            )
        return cls(processor, config.image_token_id)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The processor's own settings, with those of its image processor under `image_processor`."""
        whole = json.loads(self._processor.to_json_string())
        return {name: value for name, value in whole.items() if value is not None}

    def save_settings(self, folder: Path) -> None:
        """Writes the settings in use over those in a folder's copy of the processor's files, and keeps the rest."""
        whole, of_images = (folder / name for name in CONFIG_FILES)
        saved = json.loads(whole.read_bytes()) if whole.exists() else {}
        whole.write_text(json.dumps(saved | self.settings, indent=2), encoding="utf-8")
        if of_images.exists():
            of_images.write_text(json.dumps(self.settings["image_processor"], indent=2), encoding="utf-8")

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides which tokens an image becomes."""
        return hashlib.sha256(repr((self.placeholder, self.settings)).encode()).hexdigest()

    @property
    def frame(self) -> tuple[str, str]:
        """What a chat template writes before and after an image."""
        return getattr(self._processor, "vision_start_token", ""), getattr(self._processor, "vision_end_token", "")

    def measured(self, image: Image) -> Image:
        """Returns the image with the tokens that it has in this model."""
        return replace(image, tokens=self._expansion(image.size)[1])

    def tokenizes_like(self, other: Self) -> bool:
        """Tells whether two processors give a small and a large image the same tokens."""
        return all(self._expansion(size) == other._expansion(size) for size in ((96, 64), (1200, 1600)))

    def _measure(self, size: tuple[int, int]) -> tuple[str, ImageTokens]:
        """Returns the text that the processor writes for an image of this size, and the placeholders in it."""
        try:
            inputs = self.inputs([PIL.Image.new("RGB", size, "grey")])
        except Exception as error:  # each family's processor raises what it likes
            raise UserError(
                f"the model's processor refuses its image ({size[0]} x {size[1]} pixels: {first_line(error)}). "
                "Scale or crop it."
            ) from error
        token_ids, grid = inputs["input_ids"][0].tolist(), None
        if "image_grid_thw" in inputs:
            merged = getattr(self._processor.image_processor, "merge_size", 1)
            rows, columns = (inputs["image_grid_thw"][0, 1:] // merged).tolist()
            grid = (rows, columns) if rows * columns == token_ids.count(self.placeholder) else None
        text = self._processor.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        return text, ImageTokens(self.placeholder, token_ids.count(self.placeholder), grid)

    def inputs(self, pictures: Sequence[PIL.Image.Image], text: str | None = None) -> dict[str, Any]:
        """Returns the model's inputs for a text with an `image_token` for each picture, or for the pictures alone."""
        text = self.image_token * len(pictures) if text is None else text
        inputs = self._processor(text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    def expanded(self, text: str) -> str:
        """Returns the text with each marker replaced by what the processor writes for its image."""
        return MARKER.sub(lambda found: self._of_marker(found)[0], text)

    def token_ids(self, text: str) -> list[int]:
        """Tokenises a text with markers, adding no special tokens."""
        encoded = self._processor.tokenizer.encode(self.expanded(text), add_special_tokens=False, verbose=False)
        return self.with_image_ids(encoded, text)

    def with_image_ids(self, token_ids: list[int], text: str) -> list[int]:
        """Takes the token ids of `expanded(text)`, and replaces each image's placeholders by that image's id.

        A placeholder that the text itself spells stays an ordinary token.
        """
        spelling = self._processor.tokenizer.convert_ids_to_tokens(self.placeholder)
        replacements, end = list[int](), 0
        for found in MARKER.finditer(text):
            replacements += [self.placeholder] * text.count(spelling, end, found.start())
            replacements += [int(found["id"])] * self._of_marker(found)[1].count
            end = found.end()
        replaced = np.array(token_ids, np.int64)
        places = np.flatnonzero(replaced == self.placeholder)[: len(replacements)]
        replaced[places] = replacements
        result: list[int] = replaced.tolist()
        return result

    def _of_marker(self, found: re.Match[str]) -> tuple[str, ImageTokens]:
        return self._expansion((int(found["width"]), int(found["height"])))


def framed(text: str, processor: Processor | None) -> str:
    """Puts round each marker what a chat template would, unless the text has it already."""
    before, after = processor.frame if processor else ("", "")
    pattern = f"(?:{re.escape(before)})?({MARKER.pattern})(?:{re.escape(after)})?"
    return re.sub(pattern, lambda found: before + found[1] + after, text)


def _without_video_and_sound(kind: Any, arguments: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    """Builds a processor of this class with None for every part but its image processor and its tokenizer."""
    parts = {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(**arguments, **changes, backend="pil"),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(**arguments),
    }
    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    settings, files = kind.get_processor_dict(**arguments)
    return lenient.from_args_and_dict(list(map(parts.get, kind.get_attributes())), settings, **files, **changes)
