"""Counts the sizes of a model from which its use of memory is estimated, without loading its weights."""

import math
import statistics
from dataclasses import dataclass, fields
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.models.experts import stacked_weights
from rlhf.models.lora import LoraSettings
from rlhf.models.multimodal import VisionUse, text_decoder, tower_names
from rlhf.models.recurrent_layers import recurrent_layers


@dataclass(frozen=True)
class ModelSize:
    """A model's numbers of parameters, in all and by part, and the dimensions that its activations grow with."""

    parameters: float
    linear: float  # in the body's linear layers
    experts: float  # in the stacked weights of a mixture's experts
    active: float  # in the layers' weights that one token passes through
    head: float  # in the head, even if it is tied to the embeddings
    largest_layer: float
    adapter_per_rank: float  # the adapter's weights, with any whole modules and token rows, over its LoRA rank
    layers: float
    width: float
    cached_per_token: float  # numbers in a token's keys and values, over all attention layers
    state_per_row: float  # numbers in the recurrent and convolutional states of one row in decoding
    towers: float  # in a multimodal model's towers
    tower_linear: float  # in the towers' linear layers, which `linear` includes
    vision_active: float  # in the layers' weights that one patch of an image passes through
    vision_layers: float
    vision_width: float
    patch: float  # numbers in the pixels of one patch
    features_per_token: float  # numbers that the vision tower gives for one token of an image

    @classmethod
    def of(cls, network: PreTrainedModel, lora: LoraSettings, use: VisionUse = "unused") -> Self:
        """Counts the sizes of a network, which may be on the meta device."""
        config, head = network.config.get_text_config(), network.get_output_embeddings()
        decoder, recurrent = text_decoder(network), recurrent_layers(network)
        layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
        count, width = len(layers) or _config_value(config, "num_hidden_layers") or 1, head.weight.shape[1]
        by_layer = config.per_layer_config if getattr(config, "per_layer_attributes", None) else [config]
        body = [w for w in decoder.parameters() if w.ndim > 1 and w.shape != head.weight.shape]
        chosen = _config_value(config, "num_experts_per_tok")  # experts' matrices are stacked in one tensor
        linears = [module for module in network.modules() if isinstance(module, nn.Linear) and module is not head]
        attending = sum(map(_attends, layers)) if recurrent else count
        towers = {network.get_parameter(name) for name in tower_names(network)}
        vision_config = getattr(network.config, "vision_config", None)
        vision_layers = _vision_layers(network, vision_config)
        matrices = [weight for layer in vision_layers for weight in layer.parameters() if weight.ndim == 2]
        frames = _config_value(vision_config, "temporal_patch_size") or 1
        return cls(
            parameters=network.num_parameters(),
            linear=sum(linear.weight.numel() for linear in linears),
            experts=sum(network.get_parameter(name).numel() for name in stacked_weights(network)),
            active=sum(w[0].numel() * min(chosen, len(w)) if chosen and w.ndim == 3 else w.numel() for w in body),
            head=head.weight.numel(),
            largest_layer=max((sum(w.numel() for w in layer.parameters()) for layer in layers), default=0),
            adapter_per_rank=_adapter_per_rank(network, lora, use),
            layers=count,
            width=width,
            cached_per_token=2 * attending * statistics.mean(_key_width(each, width) for each in by_layer),
            state_per_row=sum(map(_state_size, recurrent)),
            towers=sum(weight.numel() for weight in towers),
            tower_linear=sum(linear.weight.numel() for linear in linears if linear.weight in towers),
            vision_active=sum(matrix.numel() for matrix in matrices),
            vision_layers=len(vision_layers),
            vision_width=min((matrix.shape[1] for matrix in matrices), default=0),
            patch=3 * frames * _config_value(vision_config, "patch_size") ** 2,
            features_per_token=width * (1 + len(getattr(vision_config, "deepstack_visual_indexes", ()))),
        )

    def in_layers(self, trained: float) -> float:
        """Counts how many of so many trained parameters are in the matrices of the decoder's layers."""
        return min(trained, self.linear - self.tower_linear + self.experts)

    def scaled_to(self, parameters: float) -> Self:
        """Guesses the sizes of a similar model with so many parameters, by scaling depth and width alike."""
        side = (parameters / self.parameters) ** (1 / 3)
        powers = {"layers": 1, "width": 1, "head": 1, "largest_layer": 2, "adapter_per_rank": 2, "cached_per_token": 2}
        powers["state_per_row"] = 2
        return type(self)(*(getattr(self, each.name) * side ** powers.get(each.name, 3) for each in fields(self)))


def _vision_layers(network: PreTrainedModel, vision_config: Any) -> list[nn.Module]:
    """Returns the layers of the vision tower, without those of a tower for sound."""
    models = (part for part in network.modules() if isinstance(part, PreTrainedModel))
    tower = next((part for part in models if type(part.config) is type(vision_config)), nn.Module())
    return [part for part in tower.modules() if isinstance(part, GradientCheckpointingLayer)]


def _key_width(config: Any, width: int) -> int:
    """Counts the numbers in one token's keys in one layer."""
    heads = _config_value(config, "num_attention_heads")
    head_width = _config_value(config, "head_dim") or width // (heads or 1)
    return (_config_value(config, "num_key_value_heads") or heads) * head_width


def _attends(layer: nn.Module) -> bool:
    """Tells whether a layer of a hybrid model keeps keys and values."""
    attention = {part for part in layer.modules() if type(part).__name__.endswith("Attention")}
    return bool(attention.difference(recurrent_layers(layer)))


def _state_size(layer: nn.Module) -> int:
    """Counts a recurrent layer's state: its convolutions' last inputs, and the matrices of a delta rule or of Mamba."""
    inputs = sum(part.in_channels * part.kernel_size[0] for part in layer.modules() if isinstance(part, nn.Conv1d))
    shapes = [("num_v_heads", "head_k_dim", "head_v_dim"), ("intermediate_size", "ssm_state_size")]
    return inputs + max(math.prod(_config_value(layer, side) for side in shape) for shape in shapes)


def _adapter_per_rank(network: PreTrainedModel, lora: LoraSettings, use: VisionUse) -> float:
    """Counts the adapter's parameters, divided by its LoRA rank.

    Without LoRA it counts those of the default adapter, which the advice on memory may propose.
    """
    if not lora.rank:
        lora = lora.model_copy(update=dict.fromkeys(["target_modules", "modules_to_save", "trainable_token_indices"]))
    parts = lora.parts(network, use)
    with_rows = {network.get_parameter(f"{name}.weight") for name in parts.layers_with_rows}
    others = sum(len(parts.token_indices) * matrix.shape[1] for matrix in with_rows)
    others += sum(weight.numel() for name, weight in network.named_parameters() if parts.trains_whole(name))
    linears = sum(sum(network.get_parameter(f"{name}.weight").shape) for name in parts.linears)
    experts = sum(len(stack) * sum(stack.shape[1:]) for stack in map(network.get_parameter, parts.stacks))
    return linears + experts + others / (lora.rank or 1)


def _config_value(config: Any, name: str) -> int:
    """Returns a number from the configuration: 0 if it is absent, and the greatest where layers differ."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return max(_config_value(layer, name) for layer in config.per_layer_config)
    value = getattr(config, name, None) or 0
    return int(max(value) if isinstance(value, list | tuple) else value)
