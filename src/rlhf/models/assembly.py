"""Writes a folder for transformers, from the files of `Pretrained.describe` and trained weights."""

import shutil
from collections.abc import Callable, Set
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.language_model import LanguageModel, Paths
from rlhf.models.pretrained import LORA_START, ModelSettings, Pretrained, untie


def assemble(
    description: Path, names: Set[str], fill: Callable[[LanguageModel], None], folder: Path, adapter_folder: Path
) -> None:
    """`fill` has the weights of these `names`. An adapter goes to `adapter_folder`, and is merged in as well."""

    def filled(network: PreTrainedModel) -> PreTrainedModel:
        model = LanguageModel(network, Paths(packed_attention=False, fused_head=None))
        if unused := sorted(name for name in names - model.stored().keys() if not name.startswith("value_head.")):
            raise UserError(
                f"The model in {description} has no place for the trained {unused[0]}. "
                "Use the release of transformers that it was trained with."
            )
        fill(model)
        return network

    if (description / LORA_START).exists():
        network = _merged(description / LORA_START, filled, adapter_folder)
    else:
        network = filled(_empty(description, names))
    shutil.copytree(description, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(LORA_START))
    network.generation_config = GenerationConfig.from_pretrained(description)
    network.save_pretrained(folder)
    # safetensors makes its files for their owner alone, whatever the umask.
    for weights in [*folder.glob("*.safetensors"), *adapter_folder.glob("*.safetensors")]:
        shutil.copymode(folder / "config.json", weights)


def _empty(description: Path, names: Set[str]) -> PreTrainedModel:
    config = AutoConfig.from_pretrained(description, trust_remote_code=False)
    with torch.device("meta"):
        network: PreTrainedModel = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    # A tied head is stored under the embeddings' name, so one with a name of its own was trained apart from them.
    head = next(name for name, module in network.named_modules() if module is network.get_output_embeddings())
    network.to_empty(device="cpu")
    if f"network.{head}.weight" in names:
        untie(network.config)
        network.get_output_embeddings().weight = nn.Parameter(torch.empty_like(network.get_output_embeddings().weight))
    network.tie_weights()
    return network


def _merged(record: Path, fill: Callable[[PreTrainedModel], object], adapter_folder: Path) -> PreTrainedModel:
    settings = ModelSettings.model_validate_json(record.read_text(encoding="utf-8"))
    try:
        network = Pretrained(settings).network(quantized_on=torch.device("cpu") if settings.lora.quantize else None)
    except UserError as error:
        raise UserError(
            f"{error}\nA LoRA checkpoint needs the model that it started from, named in {record}."
        ) from error
    if settings.lora.quantize:
        # The adapter was trained on the rounded weights, so it is merged into those.
        network.dequantize(torch.float32)
    adapted = settings.lora.add_adapter(network, seed=0)
    fill(network)
    config = adapted.peft_config["default"]
    config.base_model_name_or_path, config.revision = settings.path, settings.revision
    adapted.save_pretrained(str(adapter_folder), save_embedding_layers=False)
    whole: PreTrainedModel = adapted.merge_and_unload()
    return whole
