"""LoRA through peft, and QLoRA's 4-bit weights through bitsandbytes. Both libraries are imported only when used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError, require
from rlhf.models.lora_targets import find_targets, matching, vision_modules
from rlhf.models.multimodal import VisionUse
from rlhf.models.peft_layers import ADAPTER_NAME, lora_layers, vocabulary_layers
from rlhf.settings import Settings

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class TrainedParts:
    """What an adapter trains in one model, by the modules' full names."""

    linears: list[str]  # they get LoRA's two matrices
    stacks: list[str]  # weights that hold a matrix for each expert, each of which gets two matrices too
    modules: list[str]  # they are trained whole
    layers_with_rows: list[str]  # the embeddings and the head, where the rows of `token_indices` are trained
    token_indices: list[int]
    is_tied: bool  # the head and the embeddings are one matrix

    def trains_whole(self, name: str) -> bool:
        return _is_within(name, self.modules)


class LoraSettings(Settings):
    """The `model.lora` settings. A rank of 0 means that the whole model is trained."""

    rank: NonNegativeInt
    alpha: PositiveFloat
    target_modules: list[str] | None = Field(min_length=1)
    quantize: bool
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | None = None
    # No user sets this: a run keeps the version that it began with. Adapters of version 1 have no matrices on experts,
    # and have them on any linear layer, even a vision tower's or a router.
    version: int = Field(2, ge=1, le=2, exclude=True)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.quantize and not self.rank:
            raise UserError("model.lora.quantize: 4-bit weights can't be trained. Set model.lora.rank above 0.")
        if self.rank:
            require("peft", "lora", "model.lora.rank")
        if self.quantize:
            require("bitsandbytes", "qlora", "model.lora.quantize")
        return self

    def parts(self, network: PreTrainedModel, use: VisionUse = "unused") -> TrainedParts:
        """Finds what these settings name in a causal language model, which needs no weights and has no adapter yet."""
        layers = vocabulary_layers(network)
        embeddings, head = layers.values()
        is_tied = head.weight is embeddings.weight
        modules = self._whole_modules(network, use)
        if is_tied and layers.keys() & modules:  # one matrix is trained, so that the model stays tied
            if head.bias is not None:
                raise UserError(
                    "model.lora.modules_to_save: peft would drop the bias of this model's tied head. Leave the head "
                    "and the embeddings out, or use model.lora.trainable_token_indices."
                )
            modules = list(dict.fromkeys([*modules, *layers]))
        indices, size = sorted(set(self.trainable_token_indices or [])), network.config.get_text_config().vocab_size
        if indices and indices[-1] >= size:
            raise UserError(f"model.lora.trainable_token_indices: the model's ids end at {size - 1}.")
        linears, stacks = (
            [name for name in names if not _is_within(name, modules)]
            for names in find_targets(network, self.target_modules, self.version, use)
        )
        if modules and not linears and not stacks:
            raise UserError(
                "model.lora.modules_to_save leaves LoRA no layer. To train them all, set model.lora.rank=0."
            )
        if use == "trained" and self.rank and vision_modules(network).isdisjoint([*linears, *modules]):
            raise UserError(
                "model.freeze_vision is false, but model.lora.target_modules names no layer of the vision tower. Name "
                "some there or in model.lora.modules_to_save, or set model.freeze_vision=true."
            )
        with_rows = [name for name in layers if indices and not _is_within(name, modules)]
        return TrainedParts(linears, stacks, modules, with_rows, indices, is_tied)

    def _whole_modules(self, network: PreTrainedModel, use: VisionUse) -> list[str]:
        """Returns the names of the modules that `modules_to_save` selects.

        A decoder layer can't be among them, since layers are what is sharded and recomputed.
        """
        candidates = {
            name: [name]
            for name, module in network.named_modules()
            if list(module.parameters())
            and not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
            and not any(isinstance(part, GradientCheckpointingLayer) for part in module.modules())
        }
        endings, frozen = self.modules_to_save or [], vision_modules(network) if use == "frozen" else set()
        named = matching("modules_to_save", endings, candidates, "module that can be trained whole", frozen)
        for name in named:
            if not all(weight.is_floating_point() for weight in network.get_submodule(name).parameters()):
                raise UserError(
                    f"model.lora.modules_to_save: {name} is held in 4 bits, so it can't be trained. Leave it out, or "
                    "set model.lora.quantize=false."
                )
        return [name for name in named if not _is_within(name.rpartition(".")[0], named)]

    def add_adapter(
        self, network: PreTrainedModel, parts: TrainedParts, seed: int, task: str = "CAUSAL_LM", head: str = ""
    ) -> "PeftModel":
        """Adds an adapter to `network` itself, and freezes the rest. At first the adapter changes nothing.

        `network` is the language model that `parts` were found in, or a classifier with its body and its own `head`.
        """
        from peft import LoraConfig, PeftModel

        present = dict(network.named_modules()).keys()
        modules = [name for name in [*parts.modules, *filter(None, [head])] if name in present]
        rows = {name: parts.token_indices for name in parts.layers_with_rows if name in present}
        keeps_tie = parts.is_tied and not head
        config = LoraConfig(
            task_type=task,
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            target_modules=parts.linears,
            target_parameters=parts.stacks or None,
            modules_to_save=list(modules) or None,
            trainable_token_indices=rows or None,
            ensure_weight_tying=keeps_tie and bool(vocabulary_layers(network).keys() & modules),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                adapted = PeftModel(network, config)
            except ValueError as error:
                raise UserError(
                    f"model.lora: peft can't adapt these layers. Name others in model.lora.target_modules.\n{error}"
                ) from error
        # peft shortens a long list to endings such as down_proj, which on loading it would take to mean the experts.
        adapted.peft_config[ADAPTER_NAME].target_modules = set(parts.linears)  # type: ignore[attr-defined]
        if keeps_tie:
            _expect_still_tied(network)
        if config.ensure_weight_tying:
            # peft strikes the head off this list, and then wouldn't tie GPT-2's again when it loads the adapter.
            adapted.peft_config[ADAPTER_NAME].modules_to_save = modules  # type: ignore[attr-defined]
        for layer in lora_layers(network).values():
            # It would make an fp32 copy of each input, for autocast to cast back.
            layer.cast_input_dtype_enabled = False
        return adapted


def _expect_still_tied(network: PreTrainedModel) -> None:
    """Refuses an adapter that would train a tied head apart from its embeddings.

    peft goes by the layers' names and the configuration, and would otherwise untie them in silence.
    """
    embeddings, head = (
        {id(weight) for weight in layer.parameters() if weight.requires_grad}
        for layer in vocabulary_layers(network).values()
    )
    if embeddings != head:
        raise UserError(
            "model.lora: peft can't keep this model's head tied to its embeddings while it trains them. Leave them out "
            "of modules_to_save and drop trainable_token_indices, or set model.lora.rank=0."
        )


def _is_within(name: str, modules: Sequence[str]) -> bool:
    """Tells whether a module or weight is one of `modules`, or a part of one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def quantization(device: torch.device, with_tower: PreTrainedModel | None = None) -> dict[str, Any]:
    """Returns the arguments with which `from_pretrained` loads linear layers onto a device as 4-bit NF4.

    `with_tower` is the model without weights, if it will see images. Its vision tower then stays as it is, so that an
    image's features are those of the model that came in.
    """
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    if with_tower is not None:  # this list replaces the default one, which has the head
        config.llm_int8_skip_modules = [*vocabulary_layers(with_tower), *sorted(vision_modules(with_tower))]
    return {"quantization_config": config, "device_map": {"": device}}


def dequantized(weight: Tensor, gathered: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
    """Returns the whole of a weight, as `gathered` gives it, with any 4-bit values expanded."""
    if (state := getattr(weight, "quant_state", None)) is None:
        return gathered(weight)
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(gathered(weight).data, state)


def compute_quantized_in(network: nn.Module, dtype: torch.dtype) -> None:
    """Sets the type to which 4-bit layers expand their weights for each product."""
    from bitsandbytes.nn import Linear4bit

    for module in network.modules():
        if isinstance(module, Linear4bit):
            module.compute_dtype = dtype
            # Otherwise a module in eval mode repacks its weight for a kernel that passes no gradient back.
            module.support_avx512bf16_for_cpu = False
