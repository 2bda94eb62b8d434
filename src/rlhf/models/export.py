"""Writes a trained model as a folder that transformers loads, from a checkpoint's description and its weights.

The description is the folder that `Pretrained.save_description` wrote: the configuration, the tokenizer and processor,
and the layout of the files that the model came in.
"""

import copy
import logging
import shutil
from collections.abc import Callable, Set
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.exported_tensors import ExportedTensors
from rlhf.models.file_layout import NAMES_FILE, UNTRAINED_FILE, FileLayout
from rlhf.models.files import explain_load_errors
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.lora import dequantized
from rlhf.models.multimodal import is_text_part, multimodal_class_name, tower_names
from rlhf.models.partial_loading import empty_network, free_weights, load_first_layers, whole_config, with_placeholders
from rlhf.models.peft_layers import ADAPTER_NAME
from rlhf.models.pretrained import (
    INPUT_FORMAT_KEY,
    LORA_SETTINGS_FILE,
    SAVE_DTYPE_FILE,
    TRUST_FILE,
    VISION_FILE,
    Pretrained,
    meta_network,
    stated_dtype,
    untie,
)
from rlhf.models.quantized_files import take_quantization
from rlhf.models.scorer_export import ScorerExport
from rlhf.models.settings import ModelSettings, SaveDtype, read_lora_settings
from rlhf.models.weight_writer import write_weight_files

log = logging.getLogger(__name__)

_CHECKPOINT_FILES = LORA_SETTINGS_FILE, SAVE_DTYPE_FILE, TRUST_FILE, VISION_FILE, NAMES_FILE, UNTRAINED_FILE

LoadWeights = Callable[[dict[str, Tensor]], None]  # fills tensors, by their names in `LanguageModel.stored`
_Sources = dict[Tensor, Callable[[], Tensor]]  # what reads the numbers of each placeholder


@torch.no_grad()
def export_model(
    description: Path,
    names: Set[str],
    load_weights: LoadWeights,
    dtype: torch.dtype,
    folder: Path,
    adapter_folder: Path,
) -> None:
    """Writes the model to `folder` in `dtype`, holding a layer at a time. The trained weights are called `names`.

    An adapter is merged into the model, and is also written alone to `adapter_folder`, in fp32.
    """
    config = _configuration(description)
    base_settings = _lora_settings(description / LORA_SETTINGS_FILE)
    if base_settings is None:
        (network, sources), layout = _trained_network(description, names, load_weights), FileLayout.load(description)
    else:
        network, sources, layout = _lora_base(base_settings, description / LORA_SETTINGS_FILE, config)
    file_names, is_whole = layout.names_in(network) if layout else None, not is_text_part(network, config)
    # They are found before a scorer's export takes the head off.
    parts = None if base_settings is None else base_settings.lora.parts(network, base_settings.vision_use)
    scorer = ScorerExport(network, config) if hasattr(config, INPUT_FORMAT_KEY) else None

    def load_all_but_placeholders() -> None:
        paths = FastPaths(packed_attention=False, fused_head=None)
        stored = LanguageModel(network, paths, value_head=scorer.value_head if scorer else None).stored()
        if unused := sorted(name for name in names - stored.keys() if not name.startswith("value_head.")):
            raise UserError(
                f"The model in {description} has no place for the trained {unused[0]}. "
                "Use the release of transformers that it was trained with."
            )
        load_weights({name: tensor.detach() for name, tensor in stored.items() if tensor not in sources})
        if scorer:
            scorer.copy_head()

    exported = scorer.network if scorer else network
    if base_settings is None or parts is None:
        load_all_but_placeholders()
    else:
        adapted = base_settings.lora.add_adapter(
            exported, scorer.moved(parts) if scorer else parts, 0, *([scorer.task, scorer.head_name] if scorer else [])
        )
        load_all_but_placeholders()
        adapter = adapted.peft_config[ADAPTER_NAME]
        adapter.base_model_name_or_path, adapter.revision = base_settings.path, base_settings.revision
        adapted.save_pretrained(str(adapter_folder), save_embedding_layers=False)
    if scorer:
        scorer.drop_empty_towers()
    if not _trusts_code(description):  # transformers' classes were trained, and the model's code isn't copied
        for each in (config, exported.config):
            vars(each).pop("auto_map", None)
    if not (layout or is_whole):
        log.warning("Only the text decoder of this %s is exported: %s lacks the rest.", config.model_type, description)
    shutil.copytree(description, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*_CHECKPOINT_FILES))
    _save_config(exported, config if layout else exported.config, dtype, folder)
    tensors = ExportedTensors(exported, lambda each: sources.get(each, each.detach)(), dtype, layout, file_names)
    write_weight_files(tensors.planned(), tensors, folder)
    # safetensors makes its files for their owner alone, whatever the umask.
    for weights in adapter_folder.glob("*.safetensors"):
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


def _trained_network(description: Path, names: Set[str], load: LoadWeights) -> tuple[PreTrainedModel, _Sources]:
    """Builds a model that was trained whole, with placeholders for the weights in its checkpoint."""
    build = partial(
        meta_network, trust_remote_code=_trusts_code(description), with_vision=(description / VISION_FILE).exists()
    )
    network = build(config := _configuration(description))
    # A tied head is stored under the embeddings' name, so one with a name of its own was trained apart from them.
    head = next(name for name, module in network.named_modules() if module is network.get_output_embeddings())
    if f"network.{head}.weight" in names:
        untie(config)
        network = build(config)
    network = with_placeholders(network)
    frozen = {name for name in tower_names(network) if f"network.{name}" not in names}
    for name in frozen:
        network.get_parameter(name).requires_grad_(False)

    def read(name: str, weight: Tensor) -> Tensor:
        found = torch.zeros(weight.shape, dtype=weight.dtype)
        if name not in frozen:  # a frozen tower isn't in the checkpoint, and is written from the layout instead
            load({f"network.{name}": found})
        return found

    return network, {weight: partial(read, name, weight) for name, weight in network.named_parameters()}


def _lora_settings(record: Path) -> ModelSettings | None:
    return read_lora_settings(record) if record.exists() else None


def _lora_base(
    settings: ModelSettings, record: Path, config: PreTrainedConfig
) -> tuple[PreTrainedModel, _Sources, FileLayout | None]:
    """Builds the model that a LoRA run started from, with placeholders, since its checkpoints hold only the adapter."""
    needs_head = not hasattr(config, INPUT_FORMAT_KEY)
    read: Callable[[str], Tensor]
    try:
        base = Pretrained(settings)
        if (first_layers := load_first_layers(base, needs_head)) is not None:
            network, read = empty_network(base, whole_config(base, first_layers))
            free_weights(first_layers)
        else:
            loaded = base.load_network(torch.device("cpu") if settings.lora.quantize else None, needs_head)
            network = with_placeholders(base.meta_network(whole_config(base, loaded)))
            # An adapter that was trained on weights rounded to 4 bits is merged into those.
            read = lambda name: dequantized(loaded.get_parameter_or_buffer(name))  # noqa: E731
    except UserError as error:
        raise UserError(
            f"{error}\nA LoRA checkpoint needs the model that it started from, named in {record}."
        ) from error

    def source(name: str, dtype: torch.dtype) -> Tensor:
        with explain_load_errors(base.key, settings.path, "weights"):
            return read(name).to(dtype)

    tensors = network.state_dict(keep_vars=True).items()
    return network, {tensor: partial(source, name, tensor.dtype) for name, tensor in tensors}, base.layout


def export_dtype(description: Path, save_dtype: SaveDtype | None = None) -> torch.dtype:
    """Returns the type that `save_dtype` means for a checkpoint. By default it is the checkpoint's own setting."""
    record = description / SAVE_DTYPE_FILE
    setting = save_dtype or (record.read_text(encoding="utf-8").strip() if record.exists() else "fp32")
    if setting == "original":
        return stated_dtype(_configuration(description)) or torch.float32
    return {"fp32": torch.float32, "bf16": torch.bfloat16}[setting]
