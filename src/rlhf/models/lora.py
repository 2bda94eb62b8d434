"""Low-rank adapters through peft, and 4-bit weights under them through bitsandbytes. Both load only when used."""

from typing import TYPE_CHECKING, Any, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError, did_you_mean, require
from rlhf.models.adapted import adapted_layers
from rlhf.settings import Settings

if TYPE_CHECKING:
    from peft import PeftModel


class LoraSettings(Settings):
    rank: NonNegativeInt
    alpha: PositiveFloat
    target_modules: list[str] | None = Field(min_length=1)
    quantize: bool

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.quantize and not self.rank:
            raise UserError("model.lora.quantize: 4-bit weights can't be trained. Set model.lora.rank above 0.")
        if self.rank:
            require("peft", "lora", "model.lora.rank")
        if self.quantize:
            require("bitsandbytes", "qlora", "model.lora.quantize")
        return self

    def add_adapter(self, network: PreTrainedModel, seed: int, task: str = "CAUSAL_LM", head: str = "") -> "PeftModel":
        """Changes `network` itself. Only the adapter and a scorer's `head` are then trained. It starts by adding 0."""
        from peft import LoraConfig, PeftModel

        config = LoraConfig(
            task_type=task,
            modules_to_save=[head] if head else None,
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            target_modules=[name for name in self.targets(network) if name != head],
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            adapted = PeftModel(network, config)
        for layer in adapted_layers(network):
            layer.cast_input_dtype_enabled = (
                False  # it would make an fp32 copy of each input, for autocast to cast back
            )
        return adapted

    def targets(self, network: PreTrainedModel) -> list[str]:
        """Never the head: it may be tied to the embeddings, and the fused head reads its weight directly."""
        linears = [
            name
            for name, module in network.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not network.get_output_embeddings()
        ]
        endings = sorted({name.rpartition(".")[2] for name in linears})
        for target in self.target_modules or []:
            if not any(f".{name}".endswith(f".{target}") for name in linears):
                raise UserError(
                    f"model.lora.target_modules: no linear layer of the body is called {target}."
                    f"{did_you_mean(target, endings)} There are {', '.join(endings)}."
                )
        return [name for name in linears if any(f".{name}".endswith(f".{t}") for t in self.target_modules or endings)]


def merged(network: PreTrainedModel, adapter: str, revision: str | None) -> PreTrainedModel:
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(network, adapter, revision=revision, torch_device="cpu")
    whole: PreTrainedModel = adapted.merge_and_unload()
    return whole.requires_grad_()


def quantization(device: torch.device) -> dict[str, Any]:
    """Arguments of `from_pretrained`."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    return {"quantization_config": config, "device_map": {"": device}}


def compute_quantized_in(network: nn.Module, dtype: torch.dtype) -> None:
    from bitsandbytes.nn import Linear4bit

    for module in network.modules():
        if isinstance(module, Linear4bit):
            module.compute_dtype = dtype
            # Otherwise a module in eval mode repacks its weight for a kernel that passes no gradient back.
            module.support_avx512bf16_for_cpu = False
