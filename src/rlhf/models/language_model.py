"""A causal language model as one module from a packed batch to per-token scores."""

import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.kernels.attention import AttentionOptions, Segments, segment_attention
from rlhf.kernels.logprobs import LogitTransform, fused_logprobs
from rlhf.models.attention import Attend
from rlhf.types import PackedBatch, TokenScores


@dataclass(frozen=True)
class Paths:
    """What the probe found that a model can use. Attention and head fall back separately."""

    packed_attention: bool
    fused_head: LogitTransform | None


class LanguageModel(nn.Module):
    """Body and head both run inside `forward`, so a strategy that wraps this module sees every use of a weight.

    It stays in eval mode: dropout would make the trainer's log-probs differ from the sampler's.
    """

    def __init__(self, network: PreTrainedModel, paths: Paths, compute_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network = network
        self.paths = paths
        self.compute_dtype = compute_dtype
        self._selects_logits = "logits_to_keep" in inspect.signature(network.forward).parameters
        self.eval()

    def autocast(self, keep_casts: bool = False) -> AbstractContextManager[Any]:
        """Casts that are kept cost a second copy of the weights, and make a recomputed layer differ from itself."""
        enabled = self.compute_dtype != torch.float32
        return torch.autocast(self.network.device.type, self.compute_dtype, enabled, cache_enabled=keep_casts)

    def forward(self, batch: PackedBatch, temperature: float) -> TokenScores:
        with self.autocast():
            if self.paths.packed_attention:
                attend = attend_over(batch.segments)
                states = self.states(batch.predictors, **packed_inputs(batch.input_ids, batch.position_ids, attend))[0]
            else:
                states = self.states_one_by_one(batch)
            if self.paths.fused_head is None:
                logprobs = (states.float() / temperature).log_softmax(-1)
                entropy = -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)
                return TokenScores(logprobs.gather(1, batch.targets[:, None]).squeeze(1), entropy)
            head = self.network.get_output_embeddings()
            return TokenScores(
                *fused_logprobs(
                    states,
                    head.weight,
                    head.bias,
                    batch.targets,
                    temperature=temperature,
                    transform=self.paths.fused_head,
                )
            )

    def states_one_by_one(self, batch: PackedBatch) -> Tensor:
        device = batch.input_ids.device
        states = []
        for group in batch.groups:
            for branch in group.branches:
                input_ids = torch.tensor([group.prompt_ids + branch.token_ids[:-1]], device=device)
                places = torch.arange(len(group.prompt_ids) - 1, input_ids.shape[1], device=device)
                states.append(self.states(places, input_ids=input_ids, use_cache=False)[0])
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


def attend_over(segments: Segments) -> Attend:
    def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return segment_attention(query, key, value, segments, options)

    return attend


def packed_inputs(input_ids: Tensor, position_ids: Tensor, attend: Attend) -> dict[str, Any]:
    return {"input_ids": input_ids[None], "position_ids": position_ids[None], "use_cache": False, "attend": attend}
