"""Computes prompts for `generator=hf` as packed rows, leaving out what is cached or shared with a neighbour.

Outside the decoding batch, a token's keys and values of all layers lie side by side in one vector, its *state*.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.generators.prefix_cache import Cached, PrefixCache, RecurrentStates
from rlhf.images.image import Image
from rlhf.kernels.attention import AttentionOptions, segment_attention
from rlhf.kernels.recurrence import Recur, RecurrencePlan, joined
from rlhf.models.language_model import LanguageModel
from rlhf.models.packing import FEWEST_SHARED, Integers, RowBuilder, shared_ids

_ROW_TOKENS = 2048
_CACHED_PER_COMPUTED = 8  # cached tokens are copied for a pass, and this many count as one of the row's


class Prefilled(NamedTuple):
    """A prompt's states, in consecutive parts of [tokens, width], and what the model has at its last token."""

    states: list[Tensor]
    recurrent: RecurrentStates
    output: Tensor


class _Pending(NamedTuple):
    """A prompt whose first `known` tokens are `cached`, or else are those of the prompt before it in the row."""

    number: int
    token_ids: Integers
    known: int
    cached: Cached
    outside: int  # how many of the known tokens aren't in the row


class Prefiller:
    """Runs the model over prompts. `shapes` are the heads and width of each layer's keys, and then of its values."""

    def __init__(self, model: LanguageModel, cache: PrefixCache) -> None:
        self._model = model
        self._cache = cache
        self.shapes: list[torch.Size] = []

    def __call__(self, prompts: Sequence[Integers], images: Sequence[Image]) -> Iterator[tuple[int, Prefilled]]:
        """Yields each prompt's result with its index. Whatever the caller caches meanwhile serves the later rows."""
        row: list[_Pending] = []
        size = 0
        for number, token_ids in enumerate(prompts):
            pending = self._pending(number, token_ids, row)
            if pending.cached.output is None and row and size + _size(pending) > _ROW_TOKENS:
                yield from self._compute(row, images)
                row, size = [], 0
                pending = self._pending(number, token_ids, row)
            if (output := pending.cached.output) is None:
                row.append(pending)
                size += _size(pending)
            else:
                yield number, Prefilled([torch.cat(pending.cached.parts)], pending.cached.recurrent, output)
        yield from self._compute(row, images) if row else ()

    def _pending(self, number: int, token_ids: Integers, row: list[_Pending]) -> _Pending:
        """Finds out what of a prompt is known, if it joins this row."""
        cached = self._cache.find(token_ids)
        known, shared = sum(map(len, cached.parts)), shared_ids(token_ids[:-1], row[-1].token_ids) if row else 0
        # A recurrent layer has no state for the middle of what was cached.
        if shared >= max(known, FEWEST_SHARED) and not (self._model.is_recurrent and shared < row[-1].outside):
            return _Pending(number, token_ids, shared, Cached([], {}, None), min(shared, row[-1].outside))
        return _Pending(number, token_ids, known, cached, known)

    def _compute(self, row: list[_Pending], images: Sequence[Image]) -> Iterator[tuple[int, Prefilled]]:
        """Runs one pass. The keys that it attends to are those of its own tokens, followed by the cached ones."""
        builder, places = RowBuilder(), list[Integers]([np.arange(0)])
        next_cached = sum(len(each.token_ids) - each.known for each in row)
        given: dict[int, RecurrentStates] = {}  # by the places that they follow
        for each in row:
            context = places[-1][: each.known]
            if each.cached.parts:
                context = np.arange(next_cached, next_cached := next_cached + each.known)
                given[next_cached - 1] = each.cached.recurrent
            places.append(builder.add(each.token_ids[each.known :], context))
        cached_ids = [each.token_ids[: each.known] for each in row if each.cached.parts]
        input_ids, position_ids, segments, shown = builder.build(self._model.network.device, images, cached_ids)
        cached = [part for each in row for part in each.cached.parts]
        past = torch.cat(cached) if cached else None
        past_by_layer, computed = iter(() if past is None else self.by_layer(past)), list[Tensor]()

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            computed.extend((key, value))  # layers are counted by calls, since a model may run one several times
            if past is not None:
                key, value = map(torch.cat, zip((key, value), next(past_by_layer), strict=True))
            return segment_attention(query, key, value, segments, options)

        ends = {int(each[-1]): RecurrentStates() for each in places[1:]}
        plan = cache(lambda: RecurrencePlan(segments.query_lengths, segments.follows, input_ids.device, ends.keys()))

        def mix(module: nn.Module, layer: Recur, inputs: Tensor) -> Tensor:
            result, states = plan().apply(layer, inputs, {place: each[module] for place, each in given.items()})
            for place, own in ends.items():
                own[module] = joined([states[place]])
            return result

        last = torch.tensor(list(ends)).to(input_ids.device, non_blocking=True)
        outputs = self._model.packed_states(last, input_ids, position_ids, attend, mix, images=shown)
        if not computed:  # a model without attention gets a stand-in, which spares the caches a case
            computed += [outputs.new_zeros(len(input_ids), 1, 1)] * 2
        self.shapes = [states.shape[1:] for states in computed]
        new = torch.cat([states.flatten(1) for states in computed], dim=1)
        computed.clear()
        for each, own, output in zip(row, places[1:], outputs, strict=True):
            yield each.number, Prefilled(list(_runs(own, new, past)), ends[int(own[-1])], output)

    def by_layer(self, states: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views states as each layer's keys and values, which are [tokens, heads, width]."""
        parts = states.split([shape.numel() for shape in self.shapes], dim=1)
        views = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))


def _size(pending: _Pending) -> int:
    return len(pending.token_ids) - pending.known + sum(map(len, pending.cached.parts)) // _CACHED_PER_COMPUTED


def _runs(places: Integers, new: Tensor, past: Tensor | None) -> Iterator[Tensor]:
    """Yields the states at these places, as a view for each run of consecutive ones."""
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(places) != 1) + 1), len(places)]):
        first = int(places[start])
        states, first = (new, first) if past is None or first < len(new) else (past, first - len(new))
        yield states[first : first + stop - start]
