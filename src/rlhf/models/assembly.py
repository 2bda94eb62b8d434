"""Writes a folder for transformers, from the files of `Pretrained.describe` and trained weights."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.language_model import LanguageModel, Paths
from rlhf.models.pretrained import LORA_START, ModelSettings, Pretrained


def assemble(description: Path, fill: Callable[[LanguageModel], None], folder: Path, adapter_folder: Path) -> None:
    """An adapter goes to `adapter_folder`, and is merged into the model as well."""

    def filled(network: PreTrainedModel) -> PreTrainedModel:
        fill(LanguageModel(network, Paths(packed_attention=False, fused_head=None)))
        return network

    if (description / LORA_START).exists():
        network = _merged(description / LORA_START, filled, adapter_folder)
    else:
        config = AutoConfig.from_pretrained(description, trust_remote_code=False)
        with torch.device("meta"):
            network = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        network.to_empty(device="cpu").tie_weights()
        filled(network)
    shutil.copytree(description, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(LORA_START))
    network.generation_config = GenerationConfig.from_pretrained(description)
    network.save_pretrained(folder)
    # safetensors makes its files for their owner alone, whatever the umask.
    for weights in [*folder.glob("*.safetensors"), *adapter_folder.glob("*.safetensors")]:
        shutil.copymode(folder / "config.json", weights)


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
