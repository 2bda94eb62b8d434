"""Gathers a policy's full weights a layer at a time, however they are sharded, to send them to a generator."""

import copy
import itertools
import re
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rlhf.models.file_layout import FileNames
from rlhf.models.language_model import LanguageModel
from rlhf.models.merged_weights import OF_ADAPTER, adapted_weights, plain_name
from rlhf.models.multimodal import frozen_tower_names
from rlhf.protocols import WeightProvider

_NETWORK = "network."
_LAYER = re.compile(r".*?\.\d+\.|.*")


def named_full_weights(
    policy: WeightProvider,
    dtype: torch.dtype,
    as_in_files: bool,
    file_names: FileNames | None = None,
    with_frozen_towers: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Yields each weight's name and full tensor, with any adapter merged in. All ranks must iterate together.

    With `as_in_files`, tensors are named and split as in a model's files. For some, such as experts, that differs from
    how transformers holds them in memory. `file_names` are those of one model's files, in place of its family's usual
    ones. Towers that training changes are always there, and with `with_frozen_towers` all that are shown images.
    """
    model, full_tensor = policy.parts()
    assert isinstance(model, LanguageModel)
    network, buffers = model.network, dict(model.network.named_buffers())
    # How the first rank's files were read is unknown to the others, and all must give the same names.
    unconverted = copy.copy(network)
    vars(unconverted)["_weight_conversions"] = None
    names = {id(weight): _NETWORK + name for name, weight in network.named_parameters()}
    adapted = adapted_weights(network)

    def gathered(weight: Tensor) -> Tensor:
        return full_tensor(names[id(weight)]).detach()

    def read(name: str) -> Tensor:
        if name in buffers:
            return buffers[name].to(policy.device)
        weight = network.get_parameter(name)
        return (adapted[id(weight)](gathered) if id(weight) in adapted else gathered(weight)).to(dtype)

    stored = [*dict(network.named_parameters()), *(name for name in buffers if _is_stored(network, name))]
    if model.vision is None or not (with_frozen_towers or model.vision.cache is None):
        frozen = frozen_tower_names(network)
        stored = [name for name in stored if name not in frozen]
    for _, layer in itertools.groupby(
        itertools.filterfalse(OF_ADAPTER.search, stored), lambda name: _LAYER.findall(name)[0]
    ):
        tensors = {plain_name(name): read(name) for name in layer}
        if as_in_files:
            tensors = file_names.rename(tensors) if file_names else revert_weight_conversion(unconverted, tensors)
        for name, tensor in tensors.items():
            yield name, tensor.contiguous()


def _is_stored(network: torch.nn.Module, buffer: str) -> bool:
    owner, _, name = buffer.rpartition(".")
    return name not in network.get_submodule(owner)._non_persistent_buffers_set
