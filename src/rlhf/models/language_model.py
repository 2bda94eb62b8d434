"""Wraps a causal language model of transformers in one module that maps a packed batch to per-token scores."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.images.image import Image
from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.backends import Kernels
from rlhf.kernels.head import Head, LogitTransform
from rlhf.kernels.logprobs import fused_logprobs
from rlhf.models.attention import Attend
from rlhf.models.expert_parallel import parallelize_experts
from rlhf.models.experts import set_experts_forward
from rlhf.models.layer_kernels import set_layer_kernels
from rlhf.models.multimodal import frozen_tower_names, text_decoder
from rlhf.models.peft_layers import lora_layers, original, switch_adapter, weight_and_bias
from rlhf.models.recompute import recompute
from rlhf.models.recurrent_layers import Mix, MixingCache, recurrent_layers, set_recurrence_kernels
from rlhf.models.routing import Routing
from rlhf.models.tensor_parallel import parallelize_blocks
from rlhf.models.vision import Vision
from rlhf.protocols import Model
from rlhf.types import PackedBatch, Recomputation, RowImages, TokenScores

# The layers in which an image's tokens also attend to its later ones: Gemma 3 has "all", and Gemma 4 "windowed".
BidirectionalLayers = Literal["none", "all", "windowed"]


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that the start-up probe found a model can use. Attention and head fall back separately.

    `fused_head` is what the model does to its logits after the head's matrix, or None if the head can't be fused.
    """

    packed_attention: bool
    fused_head: LogitTransform | None
    kernels: Kernels = field(default_factory=Kernels)
    bidirectional_layers: BidirectionalLayers = "none"


class LanguageModel(Model):
    """A language model that returns each target's log-prob and entropy, and its value if there is a value head.

    Body and head both run inside `forward`, so a strategy that wraps this module sees every use of a weight. The module
    stays in eval mode: dropout would make the trainer's log-probs differ from the sampler's.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        paths: FastPaths,
        compute_dtype: torch.dtype = torch.float32,
        value_head: nn.Module | None = None,
        vision: Vision | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.value_head = value_head
        self.vision = vision
        self.compute_dtype = compute_dtype
        self._selects_logits = "logits_to_keep" in inspect.signature(network.forward).parameters
        set_experts_forward(network)
        self.routing = Routing(network)
        self.replays_routing = False  # whether it takes the experts that a batch names, as only the policy should
        self.is_recurrent = bool(recurrent_layers(network))
        takes = inspect.signature(network.base_model.forward).parameters
        self._cache_argument = "cache_params" if "cache_params" in takes else "past_key_values"
        self.eval()  # first, since layers are compared with their kernels in the mode that they will run in
        self.set_paths(paths)

    def set_paths(self, paths: FastPaths) -> None:
        """Chooses the paths that later passes take, and puts their layer kernels into the network."""
        self.paths = paths
        set_layer_kernels(self.network, paths.kernels.layers)
        set_recurrence_kernels(self.network, paths.kernels.recurrence)

    @property
    def is_tied(self) -> bool:
        """Whether the head and the input embeddings are one matrix. An adapter keeps them as they were."""
        head, embeddings = self.network.get_output_embeddings(), self.network.get_input_embeddings()
        return original(head).weight is original(embeddings).weight

    def layers(self) -> list[nn.Module]:
        """Returns the layers. Those of a tower in use aren't among them, since ranks don't call them equally often."""
        return layers_of(self if self.vision is None else text_decoder(self.network))

    def set_recomputation(self, recomputation: Recomputation) -> Self:
        """Sets the kind of gradient checkpointing in every layer."""
        self.recomputation = recomputation
        for layer in (layers := layers_of(self)):
            recompute(layer, recomputation, len(layers))
        return self

    def split_tensors(self, group: ProcessGroup) -> dict[Tensor, int]:
        return parallelize_blocks(self.network, group)

    def split_experts(self, group: ProcessGroup) -> dict[Tensor, int]:
        dims = parallelize_experts(self.network, group)
        if dims and self.recomputation == "long":  # ranks differ in their rows' lengths, and must recompute together
            self.set_recomputation(True)
        return dims

    def stored(self) -> dict[str, Tensor]:
        """Returns the tensors that a checkpoint holds: the adapter's under LoRA, and otherwise the whole model's.

        A tied weight appears once, under its first name. Frozen towers are left out.
        """
        if lora_layers(self):
            return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        names = self.state_dict().keys() - {f"network.{name}" for name in frozen_tower_names(self.network)}
        return {name: tensor for name, tensor in [*self.named_parameters(), *self.named_buffers()] if name in names}

    @contextmanager
    def adapter_off(self) -> Iterator[None]:
        switch_adapter(self, is_on=False)
        replays, self.replays_routing = self.replays_routing, False
        try:
            yield
        finally:
            self.replays_routing = replays
            switch_adapter(self, is_on=True)

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns the context for mixed precision.

        Autocast's cache is off: it costs a second copy of the weights, and makes a recomputed layer differ from itself.
        """
        if self.compute_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.network.device.type, self.compute_dtype, cache_enabled=False)

    def forward(self, batch: PackedBatch, temperature: float) -> TokenScores:
        with self.autocast(), nullcontext() if self.vision is None else self.vision.in_every_gradient(self.network):
            if self.paths.packed_attention:
                row = batch.input_ids, batch.position_ids, batch.attend, batch.mix
                routes = batch.routes if self.replays_routing else None
                states = self.packed_states(batch.predictors, *row, routes=routes, images=batch.images)
            else:
                states = self.states_one_by_one(batch)
            zeros = states.new_zeros(len(states), dtype=torch.float32)
            is_critic = isinstance(self.network.get_output_embeddings(), nn.Identity)
            scores = (zeros, zeros) if is_critic else self._score(states, batch, temperature)
            values = zeros if self.value_head is None else self.value_head(states)
            # FSDP hooks the outputs, and warns of views.
            return TokenScores(*(output.clone() for output in (*scores, values)))

    def _score(self, states: Tensor, batch: PackedBatch, temperature: float) -> tuple[Tensor, Tensor]:
        """Returns the targets' log-probs and the entropies, from the result of `states`."""
        targets = batch.targets
        if (transform := self.paths.fused_head) is not None:
            weight, bias = weight_and_bias(self.network.get_output_embeddings())
            if batch.read_head is not None:
                return batch.read_head(states, Head(weight, bias, transform), targets)
            return fused_logprobs(
                *(states, weight, bias, targets),
                temperature=temperature,
                transform=transform,
                backend=self.paths.kernels.head,
            )
        logprobs = (states.float() / temperature).log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)
        return logprobs.gather(1, targets[:, None]).squeeze(1), entropy

    def packed_states(
        self,
        places: Tensor,
        input_ids: Tensor,
        position_ids: Tensor,
        attend: Attend,
        mix: Mix,
        backend: str = "",
        routes: Tensor | None = None,
        images: RowImages | None = None,
    ) -> Tensor:
        """Computes `states` at some places of one packed row. `attend` and `mix` say which tokens see which."""
        inputs: dict[str, Any] = {"input_ids": input_ids[None], "position_ids": position_ids.unsqueeze(-2)}
        if images is not None and self.paths.bidirectional_layers != "none":
            attend = partial(_attend_to_whole_images, attend, self.paths.bidirectional_layers)
        inputs |= {"use_cache": False, "attend": attend, "attention_backend": backend or self.paths.kernels.attention}
        if self.is_recurrent:
            inputs[self._cache_argument] = MixingCache(mix)
        self.routing.routes = routes
        if images is None:
            return self.states(places, **inputs)[0]
        assert self.vision is not None
        with self.vision.showing(self.network, images, self.compute_dtype):
            return self.states(places, **inputs)[0]

    def tokens_computed(self, batch: PackedBatch) -> int:
        if self.paths.packed_attention:
            return super().tokens_computed(batch)
        return sum(
            len(ids) - 1 for group in batch.groups for each in group.branches for ids, _ in group.sequences(each)
        )

    def states_one_by_one(self, batch: PackedBatch) -> Tensor:
        """Computes `states` for a batch without packed attention, with a forward pass for each sequence."""
        input_ids, states = batch.input_ids, []
        for group in batch.groups:
            for branch in group.branches:
                for ids, mask in group.sequences(branch):
                    positions = input_ids.new_tensor(np.flatnonzero(mask[1:]))
                    read = ids[: np.flatnonzero(mask)[-1]] if branch.images else ids[:-1]  # which ends in no image
                    with self.plain_inputs(read.tolist(), branch.images) as inputs:
                        states.append(self.states(positions, **inputs, use_cache=False)[0])
        # A sharded model gathers its weights in each pass, so all ranks must make equally many.
        while len(states) < batch.least_sequences:
            states.append(self.states(positions[:0], input_ids=inputs["input_ids"][:, :2], use_cache=False)[0])
        return torch.cat(states)

    def plain_inputs(self, token_ids: list[int], images: Sequence[Image]) -> AbstractContextManager[dict[str, Any]]:
        """Provides the inputs with which the network's own forward pass takes one whole sequence."""
        if self.vision is None:
            return nullcontext({"input_ids": torch.tensor([token_ids], device=self.network.device)})
        return self.vision.plain_inputs(self.network, token_ids, images)

    def states(self, positions: Tensor, **inputs: Any) -> Tensor:
        """Runs the network, and returns [rows, positions, width] at the given positions of each row.

        These are the head's inputs if the head is fused, and otherwise the model's own logits.
        """
        return self.run(positions, **inputs)[0]

    def run(self, positions: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """Returns what `states` does and also the network's whole output, which holds its key-value cache."""
        if self.paths.fused_head is not None:
            output = self.network.base_model(**inputs)
            states = output.last_hidden_state[:, positions]
        elif self._selects_logits:
            output = self.network(**inputs, logits_to_keep=positions)
            states = output.logits
        else:
            output = self.network(**inputs)
            states = output.logits[:, positions]
        self.routing.end_pass(positions)
        return states, output

    def logits(self, states: Tensor) -> Tensor:
        """Turns the result of `states` into fp32 logits over the whole vocabulary, for a generator to sample from."""
        if self.paths.fused_head is None:
            return states.float()
        return self.paths.fused_head.apply_(self.network.get_output_embeddings()(states).float())


def layers_of(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, GradientCheckpointingLayer)]


def _attend_to_whole_images(
    attend: Attend, layers: BidirectionalLayers, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    return attend(query, key, value, replace(options, sees_whole_images=layers == "all" or options.window is not None))
