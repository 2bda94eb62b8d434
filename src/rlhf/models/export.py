"""Writes a trained model as a folder that transformers loads, from a checkpoint's description and its weights.

The description is the folder that `Pretrained.save_description` wrote: the configuration, the tokenizer and processor,
and the layout of the files that the model came in.
"""

import copy
import json
import logging
import re
import shutil
from collections.abc import Callable, Set
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from rlhf.errors import UserError
from rlhf.models.file_layout import NAMES_FILE, UNTRAINED_FILE, FileLayout
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.multimodal import is_text_part, multimodal_class_name, tower_names
from rlhf.models.peft_layers import ADAPTER_NAME
from rlhf.models.pretrained import (
    INPUT_FORMAT_KEY,
    LORA_SETTINGS_FILE,
    SAVE_DTYPE_FILE,
    TRUST_FILE,
    VISION_FILE,
    ModelSettings,
    Pretrained,
    SaveDtype,
    meta_network,
    read_lora_settings,
    stated_dtype,
    untie,
)
from rlhf.models.quantized_files import take_quantization
from rlhf.models.scorer_export import ScorerExport

log = logging.getLogger(__name__)

_CHECKPOINT_FILES = LORA_SETTINGS_FILE, SAVE_DTYPE_FILE, TRUST_FILE, VISION_FILE, NAMES_FILE, UNTRAINED_FILE
_SHARD_SIZE = "50GB"  # as in `save_pretrained`


def export_model(
    description: Path,
    names: Set[str],
    load_weights: Callable[[LanguageModel], None],
    dtype: torch.dtype,
    folder: Path,
    adapter_folder: Path,
) -> None:
    """Writes the model to `folder` in `dtype`. `load_weights` copies the trained weights, called `names`, into it.

    An adapter is merged into the model, and is also written alone to `adapter_folder`, in fp32.
    """
    config = _configuration(description)
    base_settings = _lora_settings(description / LORA_SETTINGS_FILE)
    if base_settings is None:
        network, layout = _empty_network(description, names), FileLayout.load(description)
    else:
        network, layout = _load_lora_base(base_settings, description / LORA_SETTINGS_FILE, config)
    file_names, is_whole = layout and layout.names_in(network), not is_text_part(network, config)
    # They are found before a scorer's export takes the head off.
    parts = None if base_settings is None else base_settings.lora.parts(network, base_settings.vision_use)
    scorer = ScorerExport(network, config) if hasattr(config, INPUT_FORMAT_KEY) else None

    def load_trained_weights() -> None:
        model = LanguageModel(
            network,
            FastPaths(packed_attention=False, fused_head=None),
            value_head=scorer.value_head if scorer else None,
        )
        if unused := sorted(name for name in names - model.stored().keys() if not name.startswith("value_head.")):
            raise UserError(
                f"The model in {description} has no place for the trained {unused[0]}. "
                "Use the release of transformers that it was trained with."
            )
        load_weights(model)
        if scorer:
            scorer.copy_head()

    exported = scorer.network if scorer else network
    if base_settings is None or parts is None:
        load_trained_weights()
    else:
        adapted = base_settings.lora.add_adapter(
            exported, scorer.moved(parts) if scorer else parts, 0, *([scorer.task, scorer.head_name] if scorer else [])
        )
        load_trained_weights()
        adapter = adapted.peft_config[ADAPTER_NAME]
        adapter.base_model_name_or_path, adapter.revision = base_settings.path, base_settings.revision
        adapted.save_pretrained(str(adapter_folder), save_embedding_layers=False)
        exported = adapted.merge_and_unload()
    if scorer:
        scorer.drop_empty_towers()
    cast_for_export(exported, dtype)
    if not _trusts_code(description):  # transformers' classes were trained, and the model's code isn't copied
        for each in (config, exported.config):
            vars(each).pop("auto_map", None)
    shutil.copytree(description, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*_CHECKPOINT_FILES))
    if layout and file_names:
        _save_config(exported, config, dtype, folder)
        _save_tensors(layout.tensors(exported, file_names), folder)
    else:
        if not is_whole:
            log.warning(
                "Only the text decoder of this %s is exported: %s lacks the rest.", config.model_type, description
            )
        if not scorer:
            exported.generation_config = GenerationConfig.from_pretrained(description)
        exported.save_pretrained(folder)
    # safetensors makes its files for their owner alone, whatever the umask.
    for weights in [*folder.glob("*.safetensors"), *adapter_folder.glob("*.safetensors")]:
        shutil.copymode(folder / "config.json", weights)


def _trusts_code(description: Path) -> bool:
    return (description / TRUST_FILE).exists()


def _configuration(description: Path) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(description, trust_remote_code=_trusts_code(description))
    take_quantization(config)  # earlier releases left it in
    return config


def _save_config(exported: PreTrainedModel, described: PreTrainedConfig, dtype: torch.dtype, folder: Path) -> None:
    """Writes the configuration of the whole model, of which `exported` may be only the text decoder."""
    is_part = is_text_part(exported, described)
    config = copy.deepcopy(described if is_part else exported.config)
    config.architectures = [multimodal_class_name(config) if is_part else type(exported).__name__]
    if not getattr(exported.config, "tie_word_embeddings", True):
        untie(config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.save_pretrained(folder)


def _save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """Writes the files of weights. `save_pretrained` can't, since it knows only the tensors of its own network."""
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=_SHARD_SIZE)
    for file, names in split.filename_to_tensors.items():
        save_file({name: tensors[name] for name in names}, folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _empty_network(description: Path, names: Set[str]) -> PreTrainedModel:
    """Builds the model in host memory, with uninitialised weights for the checkpoint to fill."""
    with_vision = (description / VISION_FILE).exists()
    network = meta_network(_configuration(description), _trusts_code(description), with_vision=with_vision)
    # A tied head is stored under the embeddings' name, so one with a name of its own was trained apart from them.
    head = next(name for name, module in network.named_modules() if module is network.get_output_embeddings())
    network.to_empty(device="cpu")
    if f"network.{head}.weight" in names:
        untie(network.config)
        network.get_output_embeddings().weight = nn.Parameter(torch.empty_like(network.get_output_embeddings().weight))
    network.tie_weights()
    for name in tower_names(network):
        if f"network.{name}" not in names:  # it was frozen, and the layout has it
            network.get_parameter(name).requires_grad_(False).zero_()
    return network


def _lora_settings(record: Path) -> ModelSettings | None:
    return read_lora_settings(record) if record.exists() else None


def _load_lora_base(
    settings: ModelSettings, record: Path, config: PreTrainedConfig
) -> tuple[PreTrainedModel, FileLayout | None]:
    """Loads the model that a LoRA run started from and its layout, since its checkpoints hold only the adapter."""
    try:
        quantized_on = torch.device("cpu") if settings.lora.quantize else None
        base = Pretrained(settings)
        network = base.load_network(quantized_on, needs_head=not hasattr(config, INPUT_FORMAT_KEY))
    except UserError as error:
        raise UserError(
            f"{error}\nA LoRA checkpoint needs the model that it started from, named in {record}."
        ) from error
    if settings.lora.quantize:
        # The adapter was trained on the rounded weights, so it is merged into those.
        network.dequantize(torch.float32)
        if base.quantization:  # `save_pretrained` would try to undo the unpacking of bitsandbytes' files
            vars(network)["_weight_conversions"] = None
    return network, base.layout


def export_dtype(description: Path, save_dtype: SaveDtype | None = None) -> torch.dtype:
    """Returns the type that `save_dtype` means for a checkpoint. By default it is the checkpoint's own setting."""
    record = description / SAVE_DTYPE_FILE
    setting = save_dtype or (record.read_text(encoding="utf-8").strip() if record.exists() else "fp32")
    if setting == "original":
        return stated_dtype(_configuration(description)) or torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[setting]


def cast_for_export(network: PreTrainedModel, dtype: torch.dtype) -> None:
    """Casts an fp32 model in place, and refuses it if a weight isn't finite before or after.

    Tensors that transformers loads in fp32 whatever the model's type, such as a router's bias, stay in fp32.
    """
    _expect_finite(network, "as trained. Export an earlier checkpoint, or train again with a lower optimizer.lr.")
    kept = [*(network._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += network._keep_in_fp32_modules or ()
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(re.search(part.replace("*", ".*"), name) for part in kept):
            tensor.data = tensor.data.to(dtype)
    for name in network.config.sub_configs:
        if (part := getattr(network.config, name)) is not None:
            part.dtype = dtype
    _expect_finite(
        network, f"in {str(dtype).removeprefix('torch.')}, whose range is too small. Set model.save_dtype=fp32."
    )


def _expect_finite(network: PreTrainedModel, cause_and_fix: str) -> None:
    for name, weight in network.named_parameters():
        if not weight.isfinite().all():
            raise UserError(f"No model was written, because {name} isn't finite {cause_and_fix}")
