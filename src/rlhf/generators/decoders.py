"""Two ways to get next-token logits for a wave of rows: with shared prompts, or with the model's own cache."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.decoding import RowLayout, shared_prompt_attention
from rlhf.models.language_model import LanguageModel, packed_inputs
from rlhf.models.packing import micro_batches, pack
from rlhf.types import Group, PackedBatch, Request

_PREFILL_TOKENS = 2048


class Decoder(Protocol):
    def prefill(self) -> Tensor:
        """Computes each prompt once, and returns the first logits of every row."""

    def keep(self, rows: Tensor) -> None:
        """Row i continues what was `rows[i]`. The others are dropped."""

    def step(self, tokens: Tensor) -> Tensor: ...


class _LayerCache:
    """One layer's keys and values, as [prompts or rows, heads, tokens, width]."""

    def __init__(self, prompts: list[tuple[Tensor, Tensor]], rows: int, capacity: int) -> None:
        keys, values = (
            pad_sequence(list(states), batch_first=True, padding_side="left").transpose(1, 2).contiguous()
            for states in zip(*prompts, strict=True)
        )
        self.prompts = keys, values
        self.own = [states.new_empty(rows, states.shape[1], capacity, states.shape[3]) for states in self.prompts]

    def append(self, key: Tensor, value: Tensor, at: int) -> tuple[Tensor, Tensor]:
        keys, values = (states[: len(key), :, : at + 1] for states in self.own)
        keys[:, :, at], values[:, :, at] = key, value
        return keys, values


class SharedPromptDecoder:
    """Holds one copy of each prompt's keys and values, whatever the number of its rows."""

    def __init__(self, model: LanguageModel, requests: Sequence[Request], max_new_tokens: int) -> None:
        self._model = model
        self._device = model.network.device
        self._prompts = [Group(request.prompt_ids, []) for request in requests]
        self._capacity = max_new_tokens - 1
        self._generated = 0
        self._layers: list[_LayerCache] = []
        self._prompt_lengths = torch.tensor([len(request.prompt_ids) for request in requests], device=self._device)
        places = [(prompt, seat) for prompt, request in enumerate(requests) for seat in range(len(request.seeds))]
        prompt, seat = torch.tensor(places, device=self._device).T
        behind = torch.arange(int(self._prompt_lengths.max()), 0, -1, device=self._device)
        padding = behind > self._prompt_lengths[prompt, None, None, None]
        self._layout = RowLayout(prompt, seat, max(len(request.seeds) for request in requests), padding)

    def prefill(self) -> Tensor:
        by_layer: list[list[tuple[Tensor, Tensor]]] = []
        rows = micro_batches(self._prompts, _PREFILL_TOKENS)
        states = torch.cat([self._prefill_row(pack(row, self._device), by_layer) for row in rows])
        while by_layer:
            self._layers.append(_LayerCache(by_layer.pop(0), len(self._layout.prompt), self._capacity))
        return self._model.logits(states)[self._layout.prompt]

    def _prefill_row(self, batch: PackedBatch, by_layer: list[list[tuple[Tensor, Tensor]]]) -> Tensor:
        lengths = batch.segments.query_lengths
        layer = 0  # counted by calls, since a model may run one attention module several times

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            nonlocal layer
            if layer == len(by_layer):
                by_layer.append([])
            by_layer[layer].extend(zip(key.split(lengths), value.split(lengths), strict=True))
            layer += 1
            return batch.attend(query, key, value, options)

        ends = torch.tensor(lengths, device=self._device).cumsum(0) - 1
        return self._model.states(ends, **packed_inputs(batch.input_ids, batch.position_ids, attend))[0]

    def keep(self, rows: Tensor) -> None:
        (moved,) = torch.where(rows != torch.arange(len(rows), device=self._device))
        for layer in self._layers:
            for states in layer.own:
                states[moved, :, : self._generated] = states[rows[moved], :, : self._generated]
        layout = self._layout
        self._layout = RowLayout(layout.prompt[rows], layout.seat[rows], layout.seats, layout.padding[rows])

    def step(self, tokens: Tensor) -> Tensor:
        layers = iter(self._layers)

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            own = layer.append(key, value, at=self._generated)
            return shared_prompt_attention(query, layer.prompts, own, self._layout, options)

        positions = self._prompt_lengths[self._layout.prompt] + self._generated
        places = torch.arange(len(tokens), device=self._device)
        states = self._model.states(places, **packed_inputs(tokens, positions, attend))[0]
        self._generated += 1
        return self._model.logits(states)


class StockDecoder:
    """For plain-path models. It takes one prompt at a time, because padding disturbs recurrent layers."""

    def __init__(self, model: LanguageModel, request: Request) -> None:
        self._model = model
        self._rows = len(request.seeds)
        self._sequences = torch.tensor([request.prompt_ids], device=model.network.device)
        self._cache: dict[str, Cache] = {}

    def prefill(self) -> Tensor:
        logits = self._forward()
        copies = self._sequences.new_zeros(self._rows)
        self.keep(copies)
        return logits[copies]

    def keep(self, rows: Tensor) -> None:
        self._sequences = self._sequences[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)  # type: ignore[arg-type]

    def step(self, tokens: Tensor) -> Tensor:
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
