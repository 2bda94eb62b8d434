"""Runs a model's vision tower, and feeds what it gives to the text decoder.

Nothing here knows a family's modules. An image is encoded by the model's own forward pass, which is stopped where it
calls its text decoder: the arguments of that call are the image's features.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.errors import UserError
from rlhf.images.image import Image, measured, shown_in, with_placeholders
from rlhf.images.processor import Processor
from rlhf.models.multimodal import text_decoder, tower_names
from rlhf.types import RowImages

# The arguments with which Qwen3-VL's decoder takes features that it adds after its first layers.
_DEEPER_FEATURES, _DEEPER_PLACES = "deepstack_visual_embeds", "visual_pos_masks"


class FeatureCache:
    """Keeps a frozen tower's features in host memory, up to `max_bytes`. Those used longest ago are dropped first."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._features: OrderedDict[tuple[int, torch.dtype], Tensor] = OrderedDict()

    def get(self, key: tuple[int, torch.dtype], encode: Callable[[], Tensor]) -> Tensor:
        if key in self._features:
            self._features.move_to_end(key)
            return self._features[key]
        with torch.no_grad():
            features = encode()
        self._features[key], self._bytes = features.cpu(), self._bytes + features.nbytes
        while self._bytes > self._max_bytes:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return features

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives another process an empty cache."""
        return FeatureCache, (self._max_bytes,)


class _DecoderCall(Exception):
    """Ends a forward pass where it calls the text decoder. Its argument is that call's keywords."""


@dataclass(frozen=True)
class Vision:
    """What a language model needs to see images. It has a `cache` only if its tower is never trained."""

    processor: Processor
    cache: FeatureCache | None

    def __deepcopy__(self, _: object) -> Self:
        """Lets a generator's copy of a sharded model fill the same cache."""
        return self

    def features(self, network: PreTrainedModel, image: Image, dtype: torch.dtype) -> Tensor:
        """Returns [tokens, layers, width]: what takes the place of each token's embedding, and what is added later.

        Images are encoded one at a time, so the result never depends on which others are in the batch or the cache.
        """
        if self.cache is None:
            return self._encode(network, image)
        features = self.cache.get((image.id, dtype), lambda: self._encode(network, image))
        return features.to(network.device, non_blocking=True)

    def _encode(self, network: PreTrainedModel, image: Image) -> Tensor:
        def stop(_: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
            raise _DecoderCall(keywords)

        inputs = on_device(network.device, self.processor.inputs([image.open()]))
        is_image = inputs["input_ids"][0] == self.processor.placeholder
        with (
            text_decoder(network).register_forward_pre_hook(stop, with_kwargs=True),
            # The text round the image is thrown away, and would only cost a gradient as large as the vocabulary.
            network.get_input_embeddings().register_forward_hook(lambda _, __, output: output.detach()),
        ):
            try:
                network.forward(**inputs, use_cache=False)
            except _DecoderCall as call:
                (given,) = call.args
        embedded = given["inputs_embeds"][0, is_image]
        if len(embedded) != measured(image).count:
            raise UserError(
                f"{image.origin}: its image has {measured(image).count} tokens in the prompt, and {len(embedded)} for "
                f"{network.name_or_path}. Give models that share one processor."
            )
        return torch.stack([embedded, *(each.to(embedded) for each in given.get(_DEEPER_FEATURES) or ())], dim=1)

    @contextmanager
    def in_every_gradient(self, network: PreTrainedModel) -> Iterator[None]:
        """Within the block, the embeddings depend on every trained weight of the tower, by a term that is 0.

        Ranks exchange gradients as these arrive, so all need the same backward pass, whichever images they have.
        Autograd runs the oldest steps last: the tower's gradients then come at the end, and in one order.
        """
        with ExitStack() as hooks:
            if self.cache is None and torch.is_grad_enabled():
                weights = map(network.get_parameter, sorted(tower_names(network)))
                zero = torch.cat([weight.flatten()[:0] for weight in weights if weight.requires_grad]).sum()
                hooks.enter_context(network.get_input_embeddings().register_forward_hook(lambda _, __, out: out + zero))
            yield

    @contextmanager
    def showing(self, network: PreTrainedModel, row: RowImages, dtype: torch.dtype) -> Iterator[None]:
        """Within the block, a pass over a packed row gets the features of the row's images at their tokens."""
        is_image = row.features >= 0
        features = torch.cat([self.features(network, image, dtype) for image in row.images])[row.features[is_image]]

        def merge(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embedded, *deeper = features.to(keywords["inputs_embeds"]).unbind(1)
            merged = {"inputs_embeds": keywords["inputs_embeds"].masked_scatter(is_image[None, :, None], embedded)}
            merged |= {_DEEPER_FEATURES: deeper, _DEEPER_PLACES: is_image[None]} if deeper else {}
            return arguments, keywords | merged

        with text_decoder(network).register_forward_pre_hook(merge, with_kwargs=True):
            yield

    @contextmanager
    def plain_inputs(
        self, network: PreTrainedModel, token_ids: Sequence[int], images: Sequence[Image]
    ) -> Iterator[dict[str, Any]]:
        """Provides the inputs with which the model's own forward pass takes one whole sequence with its images."""
        input_ids = torch.tensor([with_placeholders(token_ids, images)], device=network.device)
        forget_position_shift(network)
        if not (shown := shown_in(token_ids, images)):
            yield {"input_ids": input_ids}
            return
        inputs = on_device(network.device, self.processor.inputs([image.open() for image in shown]))
        is_image = input_ids.new_tensor([token_ids]) < 0
        inputs = with_token_types(inputs, is_image)
        # The model would take a placeholder that was sampled for a part of an image, so only its embeddings see one.
        is_sampled = (input_ids == self.processor.placeholder) & ~is_image
        hidden = input_ids.masked_fill(is_sampled, int(self.processor.placeholder == 0))

        def restore(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
            return arguments[0].where(~is_sampled, input_ids) if arguments[0].shape == input_ids.shape else None

        with ExitStack() as hooks:
            if is_sampled.any():
                hooks.enter_context(network.get_input_embeddings().register_forward_pre_hook(restore))
            yield inputs | {"input_ids": hidden}


def forget_position_shift(network: PreTrainedModel) -> None:
    """Clears the shift of positions that Qwen-VL keeps from the images of its last pass."""
    if hasattr(network.base_model, "rope_deltas"):
        vars(network.base_model)["rope_deltas"] = None


def with_token_types(inputs: dict[str, Any], is_image: Tensor) -> dict[str, Any]:
    """Returns a processor's inputs with any token types replaced by those of a whole sequence: 1 at its images."""
    return inputs | {name: is_image.long() for name in inputs if name.endswith("token_type_ids")}


def on_device(device: torch.device, inputs: dict[str, Any]) -> dict[str, Any]:
    """Moves the tensors among a processor's inputs to a device."""
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}
