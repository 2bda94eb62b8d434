"""Builds a network without its weights, and reads any part of any weight from the model's files when it is wanted.

So a rank never holds more of a model than its own shard. transformers renames and fuses tensors as it loads them, for
example by stacking experts, and its own rules for that are applied here to one weight at a time.
"""

import copy
import logging
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import Concatenate, MergeModulelist, dot_natural_key

from rlhf.errors import first_line
from rlhf.models.file_layout import FileNames
from rlhf.models.language_model import layers_of
from rlhf.models.multimodal import text_decoder
from rlhf.models.pretrained import Pretrained, untie
from rlhf.models.weight_files import WeightFiles
from rlhf.types import Index

log = logging.getLogger(__name__)


class WeightReader:
    """Reads the tensors of a network, which needs no weights and has no adapter yet, from a model's files."""

    def __init__(self, network: PreTrainedModel, files: WeightFiles) -> None:
        self._network, self._files, self.names = network, files, FileNames(network, files)
        tensors, groups = network.state_dict(keep_vars=True), defaultdict[str, list[str]](list)
        for source in sorted(self.names.targets, key=dot_natural_key):
            groups[self.names.targets[source]].append(source)
        self._sources = dict(groups)
        for first, sources in groups.items():
            if rule := self.names.conversions.get(sources[0]):  # it may split one tensor into several
                patterns = rule.converter.target_patterns
                self._sources |= {first.replace(patterns[0], other): sources for other in patterns[1:]}
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        stored = {id(tensor): name for name, tensor in reversed(tensors.items()) if name in self._sources}
        self._stored_as = {name: stored.get(id(tensor)) for name, tensor in tensors.items()}  # tied ones share a name
        self.missing = [name for name, found in self._stored_as.items() if found is None]

    def __contains__(self, name: str) -> bool:
        return self._stored_as.get(name) is not None

    def __call__(self, name: str, index: Index = ()) -> Tensor:
        """Returns a part of a tensor, in the type that it is stored in."""
        sources, shape = self._sources[name := self._stored_as[name] or name], self._shapes[name]
        if sources[0] not in self.names.conversions:
            return self._files.part(sources[0], index, shape)
        by_pattern = defaultdict[str, list[str]](list)
        for source in sources:
            by_pattern[self.names.conversions[source].pattern].append(source)
        converter: Any = copy.deepcopy(self.names.conversions[sources[0]].converter)
        wanted = range(shape[0])[index[0]] if index else range(0)
        if wanted and _stacks_experts(converter) and all(len(each) == shape[0] for each in by_pattern.values()):
            by_pattern = defaultdict(list, {pattern: each[index[0]] for pattern, each in by_pattern.items()})
            shape, index = torch.Size([len(wanted), *shape[1:]]), (slice(None), *index[1:])
        first = self.names.targets[sources[0]]
        for pattern, each in by_pattern.items():
            for source in each:
                converter.add_tensor(first, source, pattern, self._files[source])
        found = converter.convert(first, model=self._network, config=self._network.config)[name]
        whole: Tensor = found[0] if isinstance(found, list) else found
        if whole.shape != shape:
            raise ValueError(f"{name} isn't of the configured size")
        return whole[index]


def _stacks_experts(converter: Any) -> bool:
    """Tells whether row n of a converter's result comes from the tensors of expert n alone."""
    stack, *others = converter.operations
    is_stack = isinstance(stack, MergeModulelist) and stack.dim == 0
    return is_stack and all(isinstance(each, Concatenate) and each.dim > 0 for each in others)


def with_placeholders(network: PreTrainedModel, computes_buffers: bool = False) -> PreTrainedModel:
    """Gives a network on the meta device real buffers, and for each weight a single NaN that has its shape.

    To peft and to our own code it then looks like a network in host memory, so an adapter gets its usual first values.
    """
    for name, buffer in list(network.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    if computes_buffers:
        with torch.random.fork_rng(devices=[]):
            network.initialize_weights()  # as in `from_pretrained`, this is what computes buffers such as RoPE's
    for weight in network.parameters():
        number = torch.nan if weight.is_floating_point() else -1
        replace_weight(weight, torch.tensor(number, dtype=weight.dtype).expand(weight.shape))
    return network


def replace_weight(weight: Tensor, data: Tensor) -> None:
    """Changes a weight's numbers, type and device, and keeps it the same object, so that tied weights stay tied."""
    torch.utils.swap_tensors(weight, nn.Parameter(data, weight.requires_grad))


def free_weights(network: nn.Module) -> None:
    """Frees a network's weights now. Modules refer to each other in cycles, so they would wait for the collector."""
    for weight in network.parameters():
        weight.data = weight.new_empty(0)


def load_first_layers(pretrained: Pretrained, needs_head: bool = True) -> PreTrainedModel | None:
    """Has transformers load a model's first layers, and returns them if `WeightReader` reads the same from its files.

    Otherwise the result is None, and only transformers can load the model, or say what is wrong with it.
    """
    if pretrained.is_an_adapter or pretrained.is_quantized:
        return None
    pretrained.expect_trainable()
    pretrained.download_weights()
    try:
        whole = pretrained.meta_network(copy.deepcopy(pretrained.config))
        prefix = "" if needs_head else f"{whole.base_model_prefix}."
        if any(name.startswith(prefix) for name in WeightReader(whole, pretrained.weight_files()).missing):
            raise ValueError("its files lack some weights")
        if type(whole).from_pretrained.__func__ is not PreTrainedModel.from_pretrained.__func__:  # type: ignore[attr-defined]
            raise ValueError("it loads its files in a way of its own")
        # Vision towers hand features to as many as three of the decoder's layers.
        config = _first_layers_config(whole, 5 if pretrained.settings.sees_images else 2)
        loaded = pretrained.load_network(needs_head=needs_head, like=pretrained.meta_network(copy.deepcopy(config)))
        _expect_same_tensors(loaded, *empty_network(pretrained, loaded.config))
    except Exception as reason:  # a family's own code can raise anything
        log.debug("%s can't be read in parts: %s", pretrained.settings.path, first_line(reason))
        return None
    return loaded


def whole_config(pretrained: Pretrained, loaded: PreTrainedModel) -> PreTrainedConfig:
    """Returns the model's configuration, untied if transformers has found a head of its own in the files."""
    config: PreTrainedConfig = copy.deepcopy(pretrained.config)
    if loaded.get_output_embeddings().weight is not loaded.get_input_embeddings().weight:
        untie(config)
    return config


def empty_network(pretrained: Pretrained, config: PreTrainedConfig) -> tuple[PreTrainedModel, WeightReader]:
    """Returns a network with its buffers and with placeholders for weights, and what reads those from the files."""
    network = with_placeholders(pretrained.meta_network(copy.deepcopy(config)), computes_buffers=True)
    read = WeightReader(network, pretrained.weight_files())
    for name, buffer in network.named_buffers():
        if name in read:
            buffer.copy_(read(name))
    return network, read


def _expect_same_tensors(loaded: PreTrainedModel, empty: PreTrainedModel, read: WeightReader) -> None:
    """Compares every buffer and the last row of every weight with what transformers has loaded."""
    for name, weight in loaded.named_parameters():
        index = (slice(len(weight) - 1, None),) if weight.ndim else ()
        if name in read:
            torch.testing.assert_close(read(name, index).float(), weight[index].float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(dict(empty.named_buffers()), dict(loaded.named_buffers()), rtol=0, atol=0)
    if dict(empty.named_parameters()).keys() != dict(loaded.named_parameters()).keys():
        raise ValueError("it loads with other weights than its configuration describes")


def _first_layers_config(network: PreTrainedModel, fewest: int) -> PreTrainedConfig:
    """Returns the configuration of as few of a network's first layers as hold one of each kind.

    Where that would change those layers, as when they are counted from the end, it is the whole configuration.
    """
    kinds, config = _layer_kinds(network), copy.deepcopy(network.config)
    count, text = max([fewest, *(kinds.index(kind) + 1 for kind in kinds)]), config.get_text_config()
    if count >= len(kinds):
        return network.config
    try:
        for name, value in vars(text).items():
            if isinstance(value, list | tuple) and len(value) == len(kinds):
                vars(text)[name] = value[:count]
        if text.num_hidden_layers != count:  # some families derive it from such a list
            text.num_hidden_layers = count
        with torch.device("meta"):
            return config if _layer_kinds(type(network)(config)) == kinds[:count] else network.config
    except Exception:  # each family checks its configuration in its own way
        return network.config


def _layer_kinds(network: PreTrainedModel) -> list[object]:
    """Describes each decoder layer by its stated type, its modules, their switches and their weights' shapes."""

    def switches(module: nn.Module) -> dict[str, object]:
        plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)}
        return {name: value if isinstance(value, str) else bool(value) for name, value in plain.items()}

    types = list(getattr(network.config.get_text_config(), "layer_types", None) or [])
    return [
        (
            types[number : number + 1],
            [(type(module), switches(module)) for module in layer.modules()],
            [weight.shape for weight in layer.parameters()],
        )
        for number, layer in enumerate(layers_of(text_decoder(network)))
    ]
