"""Makes a model that is ready to run from its files: loads it, probes it, and adds its adapter and heads."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.errors import UserError
from rlhf.kernels.backends import Kernels
from rlhf.models.attention import IMPLEMENTATION
from rlhf.models.experts import stacked_weights
from rlhf.models.files import explain_load_errors
from rlhf.models.inspection import Findings, Inspection
from rlhf.models.language_model import FastPaths, LanguageModel
from rlhf.models.lora import compute_quantized_in
from rlhf.models.merged_weights import plain_name
from rlhf.models.multimodal import freeze_towers, set_decoder_attention, trains_towers
from rlhf.models.partial_loading import (
    empty_network,
    free_weights,
    load_first_layers,
    replace_weight,
    whole_config,
    with_placeholders,
)
from rlhf.models.peft_layers import original, vocabulary_layers
from rlhf.models.pretrained import Pretrained
from rlhf.models.value_head import ValueHead
from rlhf.models.vision import Vision
from rlhf.protocols import EmptyModel, Ranks
from rlhf.seeds import derive_seed
from rlhf.types import Index, ParallelDims, WeightPart

log = logging.getLogger(__name__)

# What a model outputs. "tokens" is the language-model head, and "both" adds a value head to it. The others have only a
# head that gives one number a token: a critic's value, a reward model's score, or the log-odds that a step is good.
Heads = Literal["tokens", "both", "values", "scores", "steps"]

_ReadWeight = Callable[[str, Index], Tensor]
_ALONE = ParallelDims()


@dataclass(frozen=True)
class LanguageModelSpec:
    """A language model that isn't loaded yet. A strategy decides where, and on which ranks, it loads."""

    pretrained: Pretrained
    seed: int = 0
    heads: Heads = "tokens"
    added_targets: Mapping[int, str] = field(default_factory=dict)  # see `AlgorithmSettings.added_targets`
    replays_routing: bool = False

    @property
    def _predicts_tokens(self) -> bool:
        return self.heads in ("tokens", "both")

    def _inspection(self, device: torch.device, compute_dtype: torch.dtype, dims: ParallelDims) -> Inspection:
        return Inspection(
            self.pretrained,
            device,
            compute_dtype,
            dims,
            must_be_causal=self.heads != "scores",  # a score is read at the last token alone
            replays_routing=self.replays_routing,
            added_targets=self.added_targets,
        )

    def load(self, device: torch.device, compute_dtype: torch.dtype, dims: ParallelDims = _ALONE) -> LanguageModel:
        """Has transformers load the whole model, in fp32 or in 4 bits, and probes it on the device."""
        inspection, is_quantized = self._inspection(device, compute_dtype, dims), self.pretrained.settings.lora.quantize
        network = self.pretrained.load_network(device if is_quantized else None, self._predicts_tokens)
        nn.Module.to(network, device)
        if is_quantized:
            compute_quantized_in(network, torch.float32)
        paths = inspection.of_network(network, network)
        model = self._with_adapter_and_heads(network, replace(paths, kernels=Kernels()), compute_dtype)
        if is_quantized:
            compute_quantized_in(model, compute_dtype)
        inspection.of_passes(model)
        model.set_paths(paths)
        return model

    def load_whole(
        self, ranks: Ranks, compute_dtype: torch.dtype, dims: ParallelDims, *, is_frozen: bool, casts_frozen: bool
    ) -> LanguageModel:
        """Loads all of the model on every rank. Where it can, it reads each weight in the type that it is to have."""
        frozen_dtype = compute_dtype if casts_frozen else torch.float32
        findings = None
        if frozen_dtype != torch.float32 and (is_frozen or self.pretrained.settings.lora.rank):
            findings = ranks.first(partial(self._probe_first_layers, ranks.device, compute_dtype, dims))

        def load() -> LanguageModel:
            if findings is None:
                model, read = self.load(ranks.device, compute_dtype, dims), None
            else:
                model, read = self._build_from_files(findings, compute_dtype)
            if is_frozen:
                model.requires_grad_(False)
            frozen = _frozen_linear_weights(model)
            for name, weight in model.named_parameters():
                dtype = frozen_dtype if weight in frozen else weight.dtype
                if read is not None:
                    replace_weight(weight, read(name, ()).to(dtype, copy=True).to(ranks.device))
                elif dtype != weight.dtype:
                    weight.data = weight.data.to(dtype)
            return model if read is None else model.to(ranks.device)

        return ranks.each(load)

    def build_empty(self, ranks: Ranks, compute_dtype: torch.dtype, dims: ParallelDims) -> EmptyModel:
        """Builds the model without its weights, of which each rank then reads its own parts from the files."""
        if findings := ranks.first(partial(self._probe_first_layers, ranks.device, compute_dtype, dims)):
            model, read = ranks.each(partial(self._build_from_files, findings, compute_dtype))
            return EmptyModel(model, lambda parts: ranks.each(partial(_read_parts, read, parts)))
        return self._build_from_first_rank(ranks, compute_dtype, dims)

    def _probe_first_layers(
        self, device: torch.device, compute_dtype: torch.dtype, dims: ParallelDims
    ) -> Findings | None:
        """Probes a copy with only a few layers. The result is None if the model's files can't be read in parts."""
        inspection = self._inspection(device, compute_dtype, dims)
        if (network := load_first_layers(self.pretrained, self._predicts_tokens)) is None:
            return None
        findings = inspection.of_host_copy(
            network, self.pretrained.meta_network(whole_config(self.pretrained, network))
        )
        free_weights(network)
        return findings

    def _build_from_files(self, findings: Findings, compute_dtype: torch.dtype) -> tuple[LanguageModel, _ReadWeight]:
        """Returns the model with placeholders for weights, and a function that reads a part of any of them."""
        network, reader = empty_network(self.pretrained, findings.config)

        def read_file(name: str, index: Index) -> Tensor:
            with explain_load_errors(self.pretrained.key, self.pretrained.settings.path, "weights"):
                return reader(name, index)

        if self.pretrained.settings.lora.trainable_token_indices:  # peft starts the trained rows from these
            for layer in filter(lambda name: f"{name}.weight" in reader, vocabulary_layers(network)):
                replace_weight(network.get_parameter(f"{layer}.weight"), read_file(f"{layer}.weight", ()).float())
        model = self._as_probed(network, findings, compute_dtype)
        added = {name: each.detach() for name, each in model.named_parameters() if _file_name(name) not in reader}
        return model, lambda name, index: added[name][index] if name in added else read_file(_file_name(name), index)

    def _build_from_first_rank(self, ranks: Ranks, compute_dtype: torch.dtype, dims: ParallelDims) -> EmptyModel:
        """Has the first rank load the whole model into host memory, and send each weight when it is asked for."""
        loaded: dict[str, Tensor] = {}

        def load() -> tuple[Findings, list[tuple[str, torch.Size]], dict[str, Tensor]]:
            inspection = self._inspection(ranks.device, compute_dtype, dims)
            network = self.pretrained.load_network(needs_head=self._predicts_tokens)
            log.info(
                "The first rank holds all of %s until it is sharded, since its files can't be read in parts.",
                self.pretrained.settings.path,
            )
            found = inspection.of_host_copy(network, network), _shapes(network)
            loaded.update(network.state_dict())
            free_weights(network)
            return *found, dict(network.named_buffers(remove_duplicate=False))

        def build() -> LanguageModel:
            network = with_placeholders(self.pretrained.meta_network(copy.deepcopy(findings.config)))
            if _shapes(network) != shapes:  # weights are sent in order, so any difference would hang or mix them up
                raise UserError(
                    f"{self.pretrained.settings.path} loads with other weights than its configuration describes, so "
                    "it can't be sharded. Save it again with save_pretrained, or choose strategy=ddp."
                )
            for name, buffer in buffers.items():
                owner, _, attribute = name.rpartition(".")
                setattr(network.get_submodule(owner), attribute, buffer)
            for name in (f"{layer}.weight" for layer in vocabulary_layers(network)):
                if name in loaded:  # peft starts any trained rows from these
                    replace_weight(network.get_parameter(name), loaded[name])
            return self._as_probed(network, findings, compute_dtype)

        findings, shapes, buffers = ranks.first(load)
        model = ranks.each(build)
        sources = {name: loaded.get(_file_name(name), each.detach()) for name, each in model.named_parameters()}
        loaded.clear()
        return EmptyModel(model, partial(_broadcast_parts, ranks, sources))

    def _as_probed(self, network: PreTrainedModel, findings: Findings, compute_dtype: torch.dtype) -> LanguageModel:
        if findings.paths.packed_attention:
            set_decoder_attention(network, IMPLEMENTATION)
        model = self._with_adapter_and_heads(network, findings.paths, compute_dtype)
        return model.set_recomputation(findings.recomputation)

    def _with_adapter_and_heads(
        self, network: PreTrainedModel, paths: FastPaths, compute_dtype: torch.dtype
    ) -> LanguageModel:
        """Adds the LoRA adapter if there is one, and a value head beside or in place of the language-model head."""
        lora, use = self.pretrained.settings.lora, self.pretrained.settings.vision_use
        freeze_towers(network, use)
        if lora.rank:
            lora.add_adapter(network, lora.parts(network, use), derive_seed(self.seed, "lora"))
        processor, cache = self.pretrained.processor, None if trains_towers(network) else self.pretrained.feature_cache
        vision = None if processor is None else Vision(processor, cache)
        model = LanguageModel(network, paths, compute_dtype, self._value_head(network, paths), vision)
        model.replays_routing = self.replays_routing
        return model

    def _value_head(self, network: PreTrainedModel, paths: FastPaths) -> ValueHead | None:
        """Makes the value head if there is one, and takes the language-model head off if that isn't needed."""
        if self.heads == "tokens":
            return None
        if paths.fused_head is None:
            raise UserError(
                f"{self.pretrained.key}.path: a critic or scorer reads the input of a model's head, but that of "
                f"{self.pretrained.settings.path} is no plain linear layer. Give another model for it."
            )
        value_head = ValueHead(
            original(network.get_output_embeddings()).in_features, network.device, self.heads != "scores"
        )
        if not self._predicts_tokens:
            network.set_output_embeddings(nn.Identity())
            files, key = self.pretrained.weight_files(), self.pretrained.key
            start = value_head.load_pretrained(files, key, self.heads == "steps")
            log.info(
                "The %s's head starts from %s.",
                "critic" if self.heads == "values" else "scorer",
                "0" if start is None else f"the reward model's `{start}`",
            )
        return value_head


def _file_name(name: str) -> str:
    """Returns the name that a weight of a `LanguageModel` has in the network as it loads."""
    return plain_name(name).removeprefix("network.")


def _shapes(network: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, weight.shape) for name, weight in network.named_parameters()]


def _frozen_linear_weights(model: nn.Module) -> set[Tensor]:
    """Returns the frozen weights that autocast would cast in every pass."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    linears = (module for module in model.modules() if type(module) is nn.Linear and module.weight not in embeddings)
    frozen = [weight for linear in linears if not linear.weight.requires_grad for weight in linear.parameters()]
    return {*frozen, *(stack for stack in map(model.get_parameter, stacked_weights(model)) if not stack.requires_grad)}


def _read_parts(read: _ReadWeight, parts: Sequence[WeightPart]) -> None:
    for name, where, into in parts:
        if into.numel():
            into.copy_(read(name, where))


def _broadcast_parts(ranks: Ranks, sources: dict[str, Tensor], parts: Sequence[WeightPart]) -> None:
    """Fills the parts from the first rank's weights, and lets go of each weight once it has been sent."""
    for name, where, into in parts:
        source = sources.pop(name)
        whole = torch.empty(source.shape, dtype=into.dtype, device=ranks.device)
        if ranks.index == 0:
            whole.copy_(source)
        dist.broadcast(whole, src=0)
        into.copy_(whole[where])
