"""Finds out whether a model can take the fast paths, by comparing them with its own forward pass.

There is no list of model names: a family that nobody has tried is either shown to agree or gets the plain path.
"""

import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.errors import UserError, first_line
from rlhf.images.image import Image
from rlhf.images.markers import marker, with_tags
from rlhf.images.processor import Processor
from rlhf.kernels.backends import REFERENCE
from rlhf.kernels.head import LogitTransform
from rlhf.models import rounding
from rlhf.models.attention import IMPLEMENTATION, UnsupportedAttention
from rlhf.models.language_model import BidirectionalLayers, FastPaths, LanguageModel
from rlhf.models.multimodal import set_decoder_attention
from rlhf.models.packing import pack
from rlhf.models.proxy_models import only_first_layers, with_short_windows
from rlhf.models.recompute import EditedInPlace
from rlhf.models.recurrent_layers import set_recurrence_kernels
from rlhf.models.vision import FeatureCache, Vision, on_device
from rlhf.types import Branch, Group, Recomputation

log = logging.getLogger(__name__)

_CAUSAL_TOKENS = 18
_PICTURES = (64, 96), (128, 32)  # heights and widths
_BEYOND_DOUBT = 0.1  # of the tolerance. Past it, another kind of attention may fit better


class _Mismatch(Exception):
    """A fast path doesn't compute what the model's own forward pass does."""


def choose_paths(network: PreTrainedModel, processor: Processor | None = None) -> FastPaths:
    """Probes an fp32 model, leaves it set to the attention that it can use, and warns of each fallback.

    With a `processor`, packed attention has to be right for images too.
    """
    transform = None
    set_recurrence_kernels(network, REFERENCE)
    # Any exception means the same as a mismatch: the model's code doesn't expect to be called this way.
    try:
        transform = _measure_head(network)
    except Exception as reason:
        log.warning("Using the model's own head, which holds full logits: %s.", _explain(reason))
    try:
        _check_attention(network, transform)
        layers = "none" if processor is None else _check_images(network, transform, processor)
    except Exception as reason:
        log.warning("Using plain attention, which is slower and repeats each prompt: %s.", _explain(reason))
        return FastPaths(packed_attention=False, fused_head=transform)
    set_decoder_attention(network, IMPLEMENTATION)
    return FastPaths(packed_attention=True, fused_head=transform, bidirectional_layers=layers)


def _explain(reason: Exception) -> str:
    is_ours = isinstance(reason, _Mismatch | UnsupportedAttention)
    return first_line(reason) if is_ours else f"its code fails when it is called our way ({first_line(reason)})"


@torch.no_grad()
def expect_causal(network: PreTrainedModel, name: str) -> None:
    """Refuses a model whose output at a token depends on later ones. Packed attention has shown that it doesn't."""
    input_ids = torch.tensor([probe_groups(network, [(_CAUSAL_TOKENS, [])])[0].prompt_ids], device=network.device)

    def logits(tokens: int) -> Tensor:
        found: Tensor = network(input_ids=input_ids[:, :tokens], use_cache=False).logits[:, : _CAUSAL_TOKENS // 3]
        return found

    try:
        _expect_close(logits(_CAUSAL_TOKENS), lambda: logits(_CAUSAL_TOKENS // 3), network, "")
    except _Mismatch:
        raise UserError(
            f"{name} isn't causal: what it predicts depends on later tokens, so its log-probs would be wrong.\n"
            "Give a causal language model. An encoder such as BERT needs is_decoder in its config.json."
        ) from None


def choose_recomputation(model: LanguageModel, wanted: Recomputation) -> None:
    """Turns gradient checkpointing on, and falls back from the selective kind if a layer can't use it."""
    if wanted and not model.layers():
        log.warning("This model's layers don't support gradient checkpointing, so it is off.")
    elif model.set_recomputation(wanted).recomputation == "selective":
        try:
            with torch.enable_grad():
                model(pack(probe_groups(model.network)[:1], model.network.device), 1.0)
        except EditedInPlace as reason:
            log.warning("Recomputing whole layers, since this model can't be selective: %s.", first_line(reason))
            model.set_recomputation(True)


@torch.no_grad()
def expect_routers(model: LanguageModel, key: str) -> None:
    """Refuses the setting `key` unless the model's routers tell their scores and their choices."""
    with model.routing.recording() as passes:
        model(pack(probe_groups(model.network)[:1], model.network.device), 1.0)
    if not passes:
        raise UserError(
            f"{key} is for a mixture of experts, and this model has no routers that we can read. Remove it."
        )


@torch.no_grad()
def _expect_close(found: Tensor, plain: Callable[[], Tensor], network: nn.Module, message: str) -> None:
    """Raises `_Mismatch` unless `found` equals, but for rounding, the result of `plain`: a pass through `network`."""
    expected = plain()
    if found.shape != expected.shape:
        raise _Mismatch(message)

    def effect_of_rounding(seed: int) -> float:
        with rounding.noisy_layers(network, seed):
            return rounding.relative_error(plain(), expected)

    # Most models agree at once, and are spared the further passes.
    error = rounding.relative_error(found, expected)
    if not (error <= rounding.TOLERANCE or error <= rounding.allowance(map(effect_of_rounding, rounding.SEEDS))):
        raise _Mismatch(message)


def probe_groups(
    network: PreTrainedModel, shapes: Sequence[tuple[int, Sequence[int]]] = ((7, [3]), (9, [4, 8]))
) -> list[Group]:
    """Returns groups of random tokens. Each shape gives the length of a prompt and the lengths of its branches."""
    generator = random.Random(0)
    vocabulary = range(len(network.get_input_embeddings().weight))  # type: ignore[arg-type]
    return [
        Group(generator.choices(vocabulary, k=n), [Branch(generator.choices(vocabulary, k=m)) for m in ms])
        for n, ms in shapes
    ]


@torch.no_grad()
def _measure_head(network: PreTrainedModel) -> LogitTransform:
    """Finds the scale and soft cap that a model applies to its logits, by making its head return known values.

    It raises `_Mismatch` if the model does anything else around its head, which the fused head would leave out.
    """
    head = network.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise _Mismatch("it isn't a plain linear layer")
    inputs = {
        "input_ids": torch.tensor([probe_groups(network)[0].prompt_ids], device=network.device),
        "use_cache": False,
    }

    def final_logits(head_output: Tensor) -> Tensor:
        with head.register_forward_hook(lambda _, __, output: head_output.expand_as(output).clone()):
            logits: Tensor = network(**inputs).logits[0, 0]
        return logits

    tiny, huge = 2.0**-20, 2.0**60
    ramp = torch.linspace(-200, 200, head.out_features, device=network.device)
    at_tiny, at_huge = final_logits(torch.where(ramp < 0, tiny, huge))[[0, -1]].tolist()
    scale = at_tiny / tiny
    transform = LogitTransform(scale, softcap=at_huge if at_huge < scale * huge / 2 else None)
    capped = transform.apply_(ramp.clone())
    _expect_close(capped, lambda: final_logits(ramp), network, "it does more than scale and cap its logits")
    fused = transform.apply_(head(network.base_model(**inputs).last_hidden_state))
    _expect_close(fused, lambda: network(**inputs).logits, network, "it does more between its body and its head")
    return transform


def _check_attention(network: PreTrainedModel, transform: LogitTransform | None) -> None:
    """Raises unless a packed row gives the same results as the model gives for each sequence alone."""
    if _rope_depends_on_length(getattr(network.config.get_text_config(), "rope_parameters", None)):
        raise _Mismatch("its position embedding depends on the sequence's length")
    if not network._can_set_attn_implementation():
        raise _Mismatch("its attention can't be replaced")
    network = with_short_windows(network)
    groups = probe_groups(network)
    batch = pack(groups, network.device)
    model = LanguageModel(network, FastPaths(packed_attention=True, fused_head=transform))
    with _packed_attention(network), _embeddings_as_leaf(network) as embeddings, torch.enable_grad():
        found = model.packed_states(batch.predictors, batch.input_ids, batch.position_ids, batch.attend, batch.mix)
        # A weak recurrent layer can hide inside any tolerance, but not from a gradient that must be exactly zero.
        last_group = found[len(groups[0].branches[0].token_ids) :]
        (influence,) = torch.autograd.grad(last_group.sin().sum(), embeddings[0])
    if influence[0, : batch.segments.query_lengths[0]].any():
        raise UnsupportedAttention("it mixes tokens outside attention")
    message = "packed and separate sequences give different results"
    _expect_close(found, lambda: model.states_one_by_one(batch), network, message)


def _probe_images(processor: Processor) -> list[Image]:
    """Returns two pictures of noise, one wide and one tall."""
    noise = np.random.RandomState(0)
    pictures = (PIL.Image.fromarray(noise.randint(256, size=(*shape, 3), dtype=np.uint8)) for shape in _PICTURES)
    return [processor.measured(Image.of_picture(picture, "The start-up probe")) for picture in pictures]


@torch.no_grad()
def expect_images_to_work(network: PreTrainedModel, processor: Processor, name: str) -> None:
    """Refuses a model unless its plain path gives what the model gives on its own processor's inputs."""
    try:
        images = _probe_images(processor)
        text = f"a\n{marker(images[0])}b{marker(images[1])}\nc"
        own = processor.inputs([image.open() for image in images], with_tags(text, processor.image_token))
        own = on_device(network.device, own)
        with Vision(processor, None).plain_inputs(network, processor.token_ids(text), images) as inputs:
            is_same = all(torch.equal(value, inputs[key]) for key, value in own.items() if isinstance(value, Tensor))
        if not is_same:
            raise _Mismatch("its processor gives inputs that we can't make from token ids and images")
    except Exception as reason:
        raise UserError(f"{name} can't be trained on images: {_explain(reason)}. Give another model.") from reason


@torch.no_grad()
def _check_images(
    network: PreTrainedModel, transform: LogitTransform | None, processor: Processor
) -> BidirectionalLayers:
    """Returns the layers that must see whole images, for a packed row with images to give the model's own results."""
    network, images = with_short_windows(network), _probe_images(processor)
    first, second = (processor.token_ids(marker(image)) for image in images)
    words = probe_groups(network, [(_CAUSAL_TOKENS, [])])[0].prompt_ids
    branches = [Branch(words[8:11], images=images), Branch([*words[11:13], *second, *words[13:]], images=images)]
    branches[1].mask = np.arange(len(branches[1].token_ids)) >= 2 + len(second)
    batch = pack([Group([*words[:5], *first, *words[5:8]], branches)], network.device)
    model = LanguageModel(network, FastPaths(True, transform), vision=Vision(processor, FeatureCache(math.inf)))
    row = batch.predictors, batch.input_ids, batch.position_ids, batch.attend, batch.mix
    errors, found = {}, {}
    with only_first_layers(network):
        expected = model.states_one_by_one(batch)
        for layers in get_args(BidirectionalLayers):
            model.paths = replace(model.paths, bidirectional_layers=layers)
            with _packed_attention(network):
                found[layers] = model.packed_states(*row, images=batch.images)
            errors[layers] = rounding.relative_error(found[layers], expected)
            if errors[layers] <= _BEYOND_DOUBT * rounding.TOLERANCE:
                break
        best: BidirectionalLayers = min(errors, key=errors.__getitem__)
        if not errors[best] <= rounding.TOLERANCE:
            message = "packed and separate sequences with images give different results"
            _expect_close(found[best], lambda: model.states_one_by_one(batch), network, message)
    return best


def _rope_depends_on_length(parameters: Any) -> bool:
    if not isinstance(parameters, dict):
        return False
    kind = parameters.get("rope_type", "")
    return "dynamic" in kind or kind == "longrope" or any(map(_rope_depends_on_length, parameters.values()))


@contextmanager
def _packed_attention(network: PreTrainedModel) -> Iterator[None]:
    original = network.config.get_text_config()._attn_implementation
    set_decoder_attention(network, IMPLEMENTATION)
    try:
        yield
    finally:
        set_decoder_attention(network, original)


@contextmanager
def _embeddings_as_leaf(network: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Collects the input embeddings of each pass as leaf tensors, so that a gradient can be taken at them."""
    leaves: list[Tensor] = []

    def capture(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with network.get_input_embeddings().register_forward_hook(capture):
        yield leaves
