"""A causal language model as one module from a packed batch to per-token scores."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.kernels.backends import REFERENCE, Kernels
from rlhf.kernels.head import Head, LogitTransform
from rlhf.kernels.logprobs import fused_logprobs
from rlhf.models.attention import Attend
from rlhf.models.layer_kernels import set_layer_kernels
from rlhf.models.peft_layers import lora_layers, original, switch_adapter, weight_and_bias
from rlhf.models.recompute import recompute
from rlhf.protocols import Model
from rlhf.types import PackedBatch, Recomputation, TokenScores


@dataclass(frozen=True)
class FastPaths:
    """What the probe found that a model can use. Attention and head fall back separately."""

    packed_attention: bool
    fused_head: LogitTransform | None
    kernels: Kernels = field(default_factory=Kernels)


class LanguageModel(Model):
    """Body and head both run inside `forward`, so a strategy that wraps this module sees every use of a weight.

    It stays in eval mode: dropout would make the trainer's log-probs differ from the sampler's.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        paths: FastPaths,
        compute_dtype: torch.dtype = torch.float32,
        value_head: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.value_head = value_head
        self.compute_dtype = compute_dtype
        self._selects_logits = "logits_to_keep" in inspect.signature(network.forward).parameters
        self.set_paths(paths)
        self.eval()

    def set_paths(self, paths: FastPaths) -> None:
        self.paths = paths
        set_layer_kernels(self.network, paths.kernels.layers)

    @property
    def is_tied(self) -> bool:
        """Whether the head and the input embeddings are one matrix. An adapter keeps them as they were."""
        head, embeddings = self.network.get_output_embeddings(), self.network.get_input_embeddings()
        return original(head).weight is original(embeddings).weight

    def layers(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def set_recomputation(self, recomputation: Recomputation) -> Self:
        self.recomputation = recomputation
        for layer in (layers := self.layers()):
            recompute(layer, recomputation, len(layers))
        return self

    def stored(self) -> dict[str, Tensor]:
        """The adapter if there is one, else what belongs in a model's files, a tied weight under its first name."""
        if lora_layers(self):
            return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        names = self.state_dict().keys()
        return {name: tensor for name, tensor in [*self.named_parameters(), *self.named_buffers()] if name in names}

    @contextmanager
    def adapter_off(self) -> Iterator[None]:
        switch_adapter(self, is_on=False)
        try:
            yield
        finally:
            switch_adapter(self, is_on=True)

    def autocast(self) -> AbstractContextManager[Any]:
        """Casts that are kept cost a second copy of the weights, and make a recomputed layer differ from itself."""
        if self.compute_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.network.device.type, self.compute_dtype, cache_enabled=False)

    def forward(self, batch: PackedBatch, temperature: float) -> TokenScores:
        with self.autocast():
            if self.paths.packed_attention:
                inputs = packed_inputs(batch.input_ids, batch.position_ids, batch.attend, self.paths.kernels.attention)
                states = self.states(batch.predictors, **inputs)[0]
            else:
                states = self.states_one_by_one(batch)
            absent = states.new_zeros(len(states), dtype=torch.float32)
            is_critic = isinstance(self.network.get_output_embeddings(), nn.Identity)
            scores = (absent, absent) if is_critic else self._score(states, batch, temperature)
            values = absent if self.value_head is None else self.value_head(states)
            # FSDP hooks the outputs, and warns of views.
            return TokenScores(*(output.clone() for output in (*scores, values)))

    def _score(self, states: Tensor, batch: PackedBatch, temperature: float) -> tuple[Tensor, Tensor]:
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

    def states_one_by_one(self, batch: PackedBatch) -> Tensor:
        device = batch.input_ids.device
        states = []
        for group in batch.groups:
            for branch in group.branches:
                input_ids = torch.tensor([group.sequence(branch)[:-1]], device=device)
                predictors = np.arange(len(group.prompt_ids) - 1, input_ids.shape[1])
                places = input_ids.new_tensor(branch.of_targets(predictors))
                states.append(self.states(places, input_ids=input_ids, use_cache=False)[0])
        while len(states) < batch.least_sequences:
            states.append(self.states(places.new_zeros(1), input_ids=input_ids[:, :2], use_cache=False)[0, :0])
        return torch.cat(states)

    def states(self, places: Tensor, **inputs: Any) -> Tensor:
        """[rows, places, width]: the head's input if it is fused, and otherwise the model's own logits."""
        return self.run(places, **inputs)[0]

    def run(self, places: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """`states`, and the model's whole output."""
        if self.paths.fused_head is not None:
            output = self.network.base_model(**inputs)
            return output.last_hidden_state[:, places], output
        if self._selects_logits:
            output = self.network(**inputs, logits_to_keep=places)
            return output.logits, output
        output = self.network(**inputs)
        return output.logits[:, places], output

    def logits(self, states: Tensor) -> Tensor:
        """Whole fp32 logits, for the one place a row that a generator samples from."""
        if self.paths.fused_head is None:
            return states.float()
        return self.paths.fused_head.apply_(self.network.get_output_embeddings()(states).float())


def packed_inputs(input_ids: Tensor, position_ids: Tensor, attend: Attend, backend: str = REFERENCE) -> dict[str, Any]:
    row = {"input_ids": input_ids[None], "position_ids": position_ids[None]}
    return row | {"use_cache": False, "attend": attend, "attention_backend": backend}
