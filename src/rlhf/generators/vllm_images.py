"""Turns a request's token ids and images into vLLM's input.

Given a whole prompt, vLLM would look for one placeholder an image and expand it. Ours are expanded already, and may
hold a placeholder that the model has sampled. So vLLM processes each image alone, and is told where its tokens are.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import AutoImageProcessor
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import PlaceholderRange
from vllm.multimodal.processing.context import InputProcessingContext

from rlhf.errors import UserError
from rlhf.images.image import Image, measured, shown_in, with_placeholders


def resize_with_pillow(arguments: Mapping[str, Any]) -> None:
    """Has vLLM compute the trainer's pixels in this process. It would use torchvision, which resizes differently."""
    files = {name: arguments[name] for name in ("revision", "trust_remote_code")}
    changes = arguments["mm_processor_kwargs"]
    image_processor = AutoImageProcessor.from_pretrained(arguments["model"], **files, **changes, backend="pil")
    get_processor = InputProcessingContext.get_hf_processor

    def with_pillow(*args: Any, **keywords: Any) -> Any:
        processor = get_processor(*args, **keywords)
        processor.image_processor = image_processor
        return processor

    InputProcessingContext.get_hf_processor = with_pillow


class _Processed(NamedTuple):
    """What vLLM makes of an image: its tower's inputs, and its token ids from the first placeholder to the last."""

    inputs: Any
    token_ids: list[int]


class PromptInputs:
    """Makes the inputs of one vLLM engine. An image is processed once, for as long as its group or episode lasts."""

    def __init__(self, renderer: Any) -> None:
        self._renderer = renderer
        self._processed = WeakKeyDictionary[Image, _Processed]()

    def __call__(self, prompt_ids: list[int], images: Sequence[Image]) -> Any:
        if not (shown := shown_in(prompt_ids, images)):
            return tokens_input(prompt_ids)
        token_ids, is_image = with_placeholders(prompt_ids, images), np.array(prompt_ids) < 0
        ends = np.cumsum([measured(image).count for image in shown])
        inputs, ranges = [], []
        for image, places in zip(shown, np.split(np.flatnonzero(is_image), ends[:-1]), strict=True):
            if (processed := self._processed.get(image)) is None:
                processed = self._processed[image] = self._process(image)
            span = slice(int(places[0]), int(places[-1]) + 1)
            if processed.token_ids != token_ids[span]:
                raise UserError(
                    f"{image.origin}: vLLM gives its image other tokens than the model's processor does "
                    f"({len(processed.token_ids)} against {len(token_ids[span])}).\nChoose generator=hf, or take out "
                    "what changes an image's size in generator.options or model.processor_kwargs."
                )
            inputs.append(processed.inputs)
            ranges.append(PlaceholderRange(span.start, span.stop - span.start, torch.from_numpy(is_image[span])))
        return mm_input(token_ids, {"image": inputs}, {"image": [image.digest for image in shown]}, {"image": ranges})

    def _process(self, image: Image) -> _Processed:
        processor = self._renderer.get_mm_processor()
        text, data = processor.dummy_inputs.get_dummy_text({"image": 1}), {"image": [image.open()]}
        alone = processor(text, processor.info.parse_mm_data(data), {"image": [image.digest]})
        runs = alone["mm_placeholders"]["image"][0].extract_embeds_range()
        return _Processed(alone["mm_kwargs"]["image"][0], alone["prompt_token_ids"][runs[0][0] : runs[-1][1] + 1])
