"""Writes a folder for transformers, from the files of `Pretrained.describe` and trained weights."""

import shutil
from collections.abc import Callable, Set
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.adapted import ADAPTER_NAME
from rlhf.models.language_model import LanguageModel, Paths
from rlhf.models.pretrained import LORA_START, READING, ModelSettings, Pretrained, untie
from rlhf.models.save_dtype import SAVE_DTYPE_FILE, cast_for_export
from rlhf.models.scorers import ScorerExport


def assemble(
    description: Path,
    names: Set[str],
    fill: Callable[[LanguageModel], None],
    dtype: torch.dtype,
    folder: Path,
    adapter_folder: Path,
) -> None:
    """Writes the model to `folder` in `dtype`. `fill` copies the trained weights, which have these `names`, into it.

    An adapter is merged into the model, and is also written alone to `adapter_folder`, in fp32.
    """
    config = AutoConfig.from_pretrained(description, trust_remote_code=False)
    start = _lora_start(description / LORA_START)
    network = _empty(config, names) if start is None else _loaded(start, description / LORA_START, config)
    parts = None if start is None else start.lora.parts(network)  # before a scorer's export takes the head off
    scorer = ScorerExport(network, config) if hasattr(config, READING) else None

    def filled() -> None:
        model = LanguageModel(
            network, Paths(packed_attention=False, fused_head=None), value_head=scorer.value_head if scorer else None
        )
        if unused := sorted(name for name in names - model.stored().keys() if not name.startswith("value_head.")):
            raise UserError(
                f"The model in {description} has no place for the trained {unused[0]}. "
                "Use the release of transformers that it was trained with."
            )
        fill(model)
        if scorer:
            scorer.take_head()

    whole = scorer.network if scorer else network
    if start is None or parts is None:
        filled()
    else:
        adapted = start.lora.add_adapter(whole, parts, 0, *([scorer.task, scorer.head_name] if scorer else []))
        filled()
        adapter = adapted.peft_config[ADAPTER_NAME]
        adapter.base_model_name_or_path, adapter.revision = start.path, start.revision
        adapted.save_pretrained(str(adapter_folder), save_embedding_layers=False)
        whole = adapted.merge_and_unload()
    cast_for_export(whole, dtype)
    shutil.copytree(description, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(LORA_START, SAVE_DTYPE_FILE))
    if not scorer:
        whole.generation_config = GenerationConfig.from_pretrained(description)
    whole.save_pretrained(folder)
    # safetensors makes its files for their owner alone, whatever the umask.
    for weights in [*folder.glob("*.safetensors"), *adapter_folder.glob("*.safetensors")]:
        shutil.copymode(folder / "config.json", weights)


def _empty(config: PreTrainedConfig, names: Set[str]) -> PreTrainedModel:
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


def _lora_start(record: Path) -> ModelSettings | None:
    return ModelSettings.model_validate_json(record.read_text(encoding="utf-8")) if record.exists() else None


def _loaded(settings: ModelSettings, record: Path, config: PreTrainedConfig) -> PreTrainedModel:
    try:
        quantized_on = torch.device("cpu") if settings.lora.quantize else None
        network = Pretrained(settings).network(quantized_on, needs_head=not hasattr(config, READING))
    except UserError as error:
        raise UserError(
            f"{error}\nA LoRA checkpoint needs the model that it started from, named in {record}."
        ) from error
    if settings.lora.quantize:
        # The adapter was trained on the rounded weights, so it is merged into those.
        network.dequantize(torch.float32)
    return network
