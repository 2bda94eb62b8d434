"""Tells a multimodal model's text decoder from its towers: the encoders and projectors that text never passes."""

from typing import Any, Literal

import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

# What a run does with a model's vision tower. It is "unused" if the run shows no images.
VisionUse = Literal["unused", "frozen", "trained"]


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def takes_images(config: PreTrainedConfig) -> bool:
    """Tells whether a model is a causal decoder that reads images in the place of some of its tokens."""
    return _is_image_text_decoder(config) and getattr(config, "image_token_id", None) is not None


def _is_image_text_decoder(config: PreTrainedConfig) -> bool:
    is_bidirectional = getattr(config.get_text_config(), "use_bidirectional_attention", False) in (True, "all")
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_known and is_multimodal(config) and not config.is_encoder_decoder and not is_bidirectional


def auto_class(config: PreTrainedConfig, with_vision: bool = False) -> Any:
    """Returns the auto class that loads a model to predict text, or None if it has no causal language model.

    For some multimodal families, such as Qwen3.5 and Llama 4, `AutoModelForCausalLM` loads the text decoder alone.
    """
    if with_vision:
        return AutoModelForImageTextToText
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in causal or AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    if takes_images(config) or (_is_image_text_decoder(config) and type(config.get_text_config()) in causal):
        return AutoModelForImageTextToText
    return None


def set_decoder_attention(network: PreTrainedModel, implementation: Any) -> None:
    """Sets the text decoder's attention, and leaves that of any tower as it is."""
    config = network.config
    if of_text := [name for name in config.sub_configs if getattr(config, name) is config.get_text_config()]:
        implementation = dict.fromkeys(["", *of_text], implementation)
    network.set_attn_implementation(implementation)


def multimodal_class_name(config: PreTrainedConfig) -> str:
    return str(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[config.model_type])


def is_text_part(network: PreTrainedModel, config: PreTrainedConfig) -> bool:
    """Tells whether a network is only the text decoder of the model that `config` describes."""
    return is_multimodal(config) and not is_multimodal(network.config)


def text_decoder(network: PreTrainedModel) -> PreTrainedModel:
    """Returns the outermost part of a network that has its text configuration. That is all of a text-only model."""
    kind = type(network.config.get_text_config())
    parts = (part for part in network.modules() if isinstance(part, PreTrainedModel) and type(part.config) is kind)
    return next(parts, network)


def tower_names(network: PreTrainedModel) -> set[str]:
    """Returns the names of the parameters that belong to neither the text decoder nor the head."""
    if (decoder := text_decoder(network)) is network:
        return set()
    parts = decoder, network.get_input_embeddings(), network.get_output_embeddings()
    of_text = {id(weight) for part in parts if part is not None for weight in part.parameters()}
    return {name for name, weight in network.named_parameters() if id(weight) not in of_text}


def vision_names(network: PreTrainedModel) -> set[str]:
    """Returns the names of the towers' parameters, less those for sound, which no image passes."""
    return {name for name in tower_names(network) if "audio" not in name}


def untrained_tower_names(network: PreTrainedModel, use: VisionUse) -> set[str]:
    return tower_names(network) - (vision_names(network) if use == "trained" else set())


def tower_buffer_names(network: PreTrainedModel) -> set[str]:
    """Returns the names of the towers' buffers, such as the bounds to which Gemma 4 clips their activations."""
    of_text = {id(buffer) for buffer in text_decoder(network).buffers()}
    return {name for name, buffer in network.named_buffers() if id(buffer) not in of_text}


def freeze_towers(network: PreTrainedModel, use: VisionUse) -> None:
    """Keeps untrained towers from the optimizer, whose weight decay would shrink them even without a gradient."""
    for name in untrained_tower_names(network, use):
        network.get_parameter(name).requires_grad_(False)


def trains_towers(network: PreTrainedModel) -> bool:
    return any(network.get_parameter(name).requires_grad for name in tower_names(network))


def frozen_tower_names(network: PreTrainedModel) -> set[str]:
    return {name for name in tower_names(network) if not network.get_parameter(name).requires_grad}
