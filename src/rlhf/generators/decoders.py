"""Two ways to get next-token logits for a batch of rows: with a KV cache that shares prompts, or the model's own."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.backends import REFERENCE
from rlhf.kernels.decoding import shared_prompt_attention
from rlhf.kernels.kv_cache import CacheLength, LayerCache, RowLayout
from rlhf.models.language_model import LanguageModel, packed_inputs
from rlhf.models.packing import micro_batches, pack
from rlhf.types import Branch, Group, PackedBatch, Request

_PREFILL_TOKENS = 2048


class Decoder(Protocol):
    """A model with the KV cache of one batch of responses, one a row."""

    is_replayable: bool  # a step launches the same kernels on the same memory, however many tokens are written

    def prefill(self) -> Tensor:
        """Computes each prompt once, and returns the first logits of every row."""

    def keep(self, rows: Tensor, written: int) -> None:
        """Makes row i continue what was row `rows[i]`, and drops the others. Each has `written` tokens cached."""

    def step(self, tokens: Tensor, written: CacheLength) -> Tensor:
        """Appends a token to each row, and returns the logits of the next."""


def _prefill_group(prompt_ids: list[int]) -> Group:
    """Wraps a prompt as a group with one dummy target, so that the packed pass returns its next-token state.

    The prompt's last token goes into the branch, where it is never shared with another prompt. So each prompt gets a
    segment of its own, which lists all of its keys.
    """
    return Group(prompt_ids[:-1], [Branch([prompt_ids[-1], 0], mask=[False, True])])


class SharedPromptDecoder:
    """A decoder that caches each prompt's keys and values once, however many responses continue it.

    Repeating a step does no harm, so a step can be captured as a CUDA graph.
    """

    def __init__(self, model: LanguageModel, requests: Sequence[Request], max_new_tokens: int) -> None:
        self._model = model
        self._kernels = model.paths.kernels
        self._device = model.network.device
        self.is_replayable = self._device.type == "cuda" and self._kernels.decoding != REFERENCE
        self._prompts = [_prefill_group(request.prompt_ids) for request in requests]
        self._capacity = max_new_tokens - 1
        # A row that has ended may run on beside others, but not past the end of the model's context.
        self._last_position = max(len(r.prompt_ids) + (r.max_tokens or max_new_tokens) for r in requests) - 1
        self._layers: list[LayerCache] = []
        lengths, rows = [len(r.prompt_ids) for r in requests], [len(r.seeds) for r in requests]
        self._layout = RowLayout.of(lengths, rows, self._device)

    def prefill(self) -> Tensor:
        by_layer: list[list[tuple[Tensor, Tensor]]] = []
        rows = micro_batches(self._prompts, _PREFILL_TOKENS)
        states = torch.cat([self._prefill_row(pack(row, self._device), by_layer) for row in rows])
        while by_layer:
            self._layers.append(LayerCache(by_layer.pop(0), len(self._layout.prompt), self._capacity))
        return self._model.logits(states)[self._layout.prompt]

    def _prefill_row(self, batch: PackedBatch, by_layer: list[list[tuple[Tensor, Tensor]]]) -> Tensor:
        """Runs one packed row of prompts, adds their keys and values to `by_layer`, and returns their last states."""
        indices, lengths = batch.segments.key_indices, batch.segments.key_lengths
        layer = 0  # counted by calls, since a model may run one attention module several times

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            nonlocal layer
            if layer == len(by_layer):
                by_layer.append([])
            by_layer[layer].extend(zip(key[indices].split(lengths), value[indices].split(lengths), strict=True))
            layer += 1
            return batch.attend(query, key, value, options)

        inputs = packed_inputs(batch.input_ids, batch.position_ids, attend, self._kernels.attention)
        return self._model.states(batch.predictors, **inputs)[0]

    def keep(self, rows: Tensor, written: int) -> None:
        (moved,) = torch.where(rows != torch.arange(len(rows), device=self._device))
        for layer in self._layers:
            for states in layer.own:
                states[moved, :, :written] = states[rows[moved], :, :written]
        self._layout = self._layout.select(rows)

    def step(self, tokens: Tensor, written: CacheLength) -> Tensor:
        layers = iter(self._layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            return shared_prompt_attention(query, key, value, next(layers), self._layout, written, options)

        positions = (self._layout.prompt_length + written.on_device).clamp(max=self._last_position)
        rows = torch.arange(len(tokens), device=self._device)
        states = self._model.states(rows, **packed_inputs(tokens, positions, attend, self._kernels.decoding))[0]
        return self._model.logits(states)


class TransformersCacheDecoder:
    """A decoder that uses the model's own cache, for models that can't use packed attention.

    It takes one prompt at a time, because padding disturbs recurrent layers.
    """

    is_replayable = False

    def __init__(self, model: LanguageModel, request: Request) -> None:
        self._model = model
        self._rows = len(request.seeds)
        self._sequences = torch.tensor([request.prompt_ids], device=model.network.device)
        self._cache: dict[str, Cache] = {}

    def prefill(self) -> Tensor:
        logits = self._forward()
        copies = self._sequences.new_zeros(self._rows)
        self.keep(copies, 0)
        return logits[copies]

    def keep(self, rows: Tensor, written: int) -> None:
        self._sequences = self._sequences[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)  # type: ignore[arg-type]

    def step(self, tokens: Tensor, written: CacheLength) -> Tensor:
        self._sequences = torch.cat([self._sequences, tokens[:, None]], dim=1)
        return self._forward()

    def _forward(self) -> Tensor:
        # A model that returns no standard cache is given the whole sequence again.
        unseen = self._sequences[:, -1:] if self._cache else self._sequences
        inputs: dict[str, Any] = {"input_ids": unseen, "use_cache": True, **self._cache}
        states, output = self._model.run(unseen.new_tensor([unseen.shape[1] - 1]), **inputs)
        # The cache goes back in under the name it came out with, which varies by family and release.
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return self._model.logits(states[:, 0])
