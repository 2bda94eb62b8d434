"""Keeps what it takes to write a trained network as the model that it came from: tensor names, and untrained tensors.

transformers renames and fuses tensors as it loads them, and passes over some, such as those of multi-token prediction.
Which is which is asked of its own loading rules, so a trained tensor is recognised however the files spell its name.
"""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from rlhf.models.multimodal import VisionUse, tower_buffer_names, untrained_tower_names
from rlhf.models.peft_layers import vocabulary_layers
from rlhf.models.weight_files import WeightFiles

# Files of a checkpoint's description.
NAMES_FILE = "tensor_names.json"
UNTRAINED_FILE = "untrained.safetensors"

_VALUE_HEADS = ("score.", "value_head.", "v_head.")  # they would be stale on a body that has been trained since


class Conversion(NamedTuple):
    """The rule by which transformers fuses or splits a tensor of the files, and which of its patterns matches."""

    converter: WeightConverter
    pattern: str


class FileNames:
    """The names that a network's tensors have in a model's files. The network needs no weights, and has no adapter."""

    def __init__(self, network: PreTrainedModel, names: Iterable[str]) -> None:
        rules, tensors, prefix = get_model_conversion_mapping(network), network.state_dict(), network.base_model_prefix
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.targets: dict[str, str] = {}  # the network's tensor that each name of the files is loaded into
        self._names: dict[str, list[str]] = {}  # by the name that a tensor has once any fusing is undone
        self.conversions: dict[str, Conversion] = {}  # for those names of the files that aren't just renamed
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name in names:
            target, pattern = rename_source_key(name, renamings, converters, prefix, tensors)
            if target not in tensors and name in tensors:
                target, pattern = name, None
            if target not in tensors:
                continue
            self.targets[name] = unfused = target
            if pattern is not None:
                self.conversions[name] = Conversion(by_pattern[pattern], pattern)
                unfused, fused = (rename_source_key(name, renamings, each)[0] for each in ([], converters))
                if target != fused:  # the files have the base model's prefix and the network doesn't, or the reverse
                    unfused = f"{prefix}.{unfused}" if len(target) > len(fused) else unfused.removeprefix(f"{prefix}.")
            self._names.setdefault(unfused, []).append(name)
        self._unfusing, patterns = copy.copy(network), {each.pattern for each in self.conversions.values()}
        vars(self._unfusing)["_weight_conversions"] = [
            converter for converter in converters if patterns.intersection(converter.source_patterns)
        ]

    def rename(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Names and splits some of the network's tensors as the files do. One that the files lack keeps its name."""
        unfused = revert_weight_conversion(self._unfusing, tensors)
        return {name: tensor for own, tensor in unfused.items() for name in self._names.get(own, [own])}


@dataclass(frozen=True)
class FileLayout:
    """Every tensor of a model's files: which are trained, which only repeat a trained one, and which stay the same."""

    trained: list[str]
    copies: dict[str, str]  # the name of the trained tensor, by that of its copy
    untrained: dict[str, Tensor]

    @classmethod
    def read(
        cls,
        files: WeightFiles,
        network: PreTrainedModel,
        dtype: torch.dtype,
        merged: Mapping[str, Tensor],
        use: VisionUse,
    ) -> Self:
        """Sorts the tensors of the files that `network` is loaded from. `dtype` is for those that are dequantised.

        `merged` has the towers' weights where the run started from an adapter, which may have changed them.
        """
        names, towers = FileNames(network, files), untrained_tower_names(network, use) | tower_buffer_names(network)
        trained = [name for name, target in names.targets.items() if target not in towers]
        others = sorted({name for name in files if not name.startswith(_VALUE_HEADS)} - {*trained})
        untrained = {name: files.as_carried(name, dtype) for name in others}
        for name, tensor in names.rename({name: merged[name] for name in towers & merged.keys()}).items():
            if not tensor.equal(untrained[name].to(tensor)):
                untrained[name] = tensor
        # DeepSeek's and GLM's layers for multi-token prediction store the embeddings and the head a second time.
        matrices = {
            f"{layer}.weight": module.get_parameter("weight").shape
            for layer, module in vocabulary_layers(network).items()
        }
        copies = {
            name: original
            for original in trained
            if (shape := matrices.get(names.targets[original]))
            for name, tensor in untrained.items()
            if tensor.shape[1:] == shape[1:] and name not in names.targets and _is_equal(tensor, files[original])
        }
        return cls(trained, copies, {name: tensor for name, tensor in untrained.items() if name not in copies})

    def save(self, description: Path) -> None:
        names = {"trained": self.trained, "copies": self.copies}
        (description / NAMES_FILE).write_text(json.dumps(names, indent=1), encoding="utf-8")
        if self.untrained:
            save_file(_unshared(self.untrained), description / UNTRAINED_FILE)
            (description / UNTRAINED_FILE).chmod((description / NAMES_FILE).stat().st_mode)

    @classmethod
    def load(cls, description: Path) -> Self | None:
        """Returns the layout in a checkpoint's description, or None if it has none."""
        if not (description / NAMES_FILE).exists():
            return None
        untrained = load_file(description / UNTRAINED_FILE) if (description / UNTRAINED_FILE).exists() else {}
        return cls(**json.loads((description / NAMES_FILE).read_text(encoding="utf-8")), untrained=untrained)

    def names_in(self, network: PreTrainedModel) -> FileNames:
        return FileNames(network, [*self.trained, *self.untrained])

    def with_copies(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns what the files hold for some of a network's renamed tensors: none that stay the same, and copies."""
        copies = {name: trained[original] for name, original in self.copies.items() if original in trained}
        return {name: tensor for name, tensor in {**trained, **copies}.items() if name not in self.untrained}


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.equal(second)


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives each tensor contiguous memory of its own, as safetensors asks."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        result[name] = (tensor.clone() if tensor.data_ptr() in seen else tensor).contiguous()
        seen.add(tensor.data_ptr())
    return result
