"""Computes prompts for `generator=hf` as packed rows, leaving out what is cached or shared with a neighbour.

Outside the decoding batch, a token's keys and values of all layers lie side by side in one vector, its *state*.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.generators.prefix_cache import PrefixCache
from rlhf.kernels.attention import AttentionOptions, segment_attention
from rlhf.models.language_model import LanguageModel, packed_inputs
from rlhf.models.packing import FEWEST_SHARED, Integers, RowBuilder, shared_ids

_ROW_TOKENS = 2048
_CACHED_PER_COMPUTED = 8  # cached tokens are copied for a pass, and this many count as one of the row's


class Prefilled(NamedTuple):
    """A prompt's states, in consecutive parts of [tokens, width], and the model's output at its last token."""

    states: list[Tensor]
    output: Tensor


class _Pending(NamedTuple):
    """A prompt whose first `known` tokens are `cached`, or else are those of the prompt before it in the row."""

    number: int
    token_ids: Integers
    known: int
    cached: list[Tensor]


class Prefiller:
    """Runs the model over prompts. `shapes` are the heads and width of each layer's keys, and then of its values."""

    def __init__(self, model: LanguageModel, cache: PrefixCache) -> None:
        self._model = model
        self._cache = cache
        self.shapes: list[torch.Size] = []

    def __call__(self, prompts: Sequence[Integers]) -> Iterator[tuple[int, Prefilled]]:
        """Yields each prompt's result with its index. Whatever the caller caches meanwhile serves the later rows."""
        row: list[_Pending] = []
        size = 0
        for number, token_ids in enumerate(prompts):
            pending, output = self._pending(number, token_ids, row)
            if output is None and row and size + _size(pending) > _ROW_TOKENS:
                yield from self._compute(row)
                row, size = [], 0
                pending, output = self._pending(number, token_ids, row)
            if output is None:
                row.append(pending)
                size += _size(pending)
            else:
                yield number, Prefilled([torch.cat(pending.cached)], output)
        yield from self._compute(row) if row else ()

    def _pending(self, number: int, token_ids: Integers, row: list[_Pending]) -> tuple[_Pending, Tensor | None]:
        """Finds out what of a prompt is known, if it joins this row. If all is, its output is returned too."""
        cached, output = self._cache.find(token_ids)
        known, shared = sum(map(len, cached)), shared_ids(token_ids[:-1], row[-1].token_ids) if row else 0
        if shared >= max(known, FEWEST_SHARED):
            return _Pending(number, token_ids, shared, []), None
        return _Pending(number, token_ids, known, cached), output

    def _compute(self, row: list[_Pending]) -> Iterator[tuple[int, Prefilled]]:
        """Runs one pass. The keys that it attends to are those of its own tokens, followed by the cached ones."""
        builder, places = RowBuilder(), list[Integers]([np.arange(0)])
        next_cached = sum(len(each.token_ids) - each.known for each in row)
        for each in row:
            context = places[-1][: each.known]
            if each.cached:
                context = np.arange(next_cached, next_cached := next_cached + each.known)
            places.append(builder.add(each.token_ids[each.known :], context))
        input_ids, position_ids, segments = builder.tensors(self._model.network.device)
        cached = [part for each in row for part in each.cached]
        past = torch.cat(cached) if cached else None
        past_by_layer, computed = iter(() if past is None else self.by_layer(past)), list[Tensor]()

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            computed.extend((key, value))  # layers are counted by calls, since a model may run one several times
            if past is not None:
                key, value = map(torch.cat, zip((key, value), next(past_by_layer), strict=True))
            return segment_attention(query, key, value, segments, options)

        inputs = packed_inputs(input_ids, position_ids, attend, self._model.paths.kernels.attention)
        last = torch.tensor([each[-1] for each in places[1:]]).to(input_ids.device, non_blocking=True)
        outputs = self._model.states(last, **inputs)[0]
        self.shapes = [states.shape[1:] for states in computed]
        new = torch.cat([states.flatten(1) for states in computed], dim=1)
        computed.clear()
        for each, own, output in zip(row, places[1:], outputs, strict=True):
            yield each.number, Prefilled(list(_runs(own, new, past)), output)

    def by_layer(self, states: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views states as each layer's keys and values, which are [tokens, heads, width]."""
        parts = states.split([shape.numel() for shape in self.shapes], dim=1)
        views = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))


def _size(pending: _Pending) -> int:
    return len(pending.token_ids) - pending.known + sum(map(len, pending.cached)) // _CACHED_PER_COMPUTED


def _runs(places: Integers, new: Tensor, past: Tensor | None) -> Iterator[Tensor]:
    """Yields the states at these places, as a view for each run of consecutive ones."""
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(places) != 1) + 1), len(places)]):
        first = int(places[start])
        states, first = (new, first) if past is None or first < len(new) else (past, first - len(new))
        yield states[first : first + stop - start]
