"""Two ways to get next-token logits for a batch of rows: with a KV cache that shares prompts, or the model's own."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from rlhf.errors import first_line
from rlhf.generators.prefill import Prefiller
from rlhf.generators.prefix_cache import PrefixCache
from rlhf.generators.recurrent_states import RowStates
from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.decoding import shared_prompt_attention
from rlhf.kernels.kv_cache import CacheLength, CacheShape, LayerCache, RowLayout
from rlhf.models.image_layout import position_shift
from rlhf.models.language_model import LanguageModel
from rlhf.models.packing import Integers
from rlhf.models.probe import probe_groups
from rlhf.models.rounding import relative_error
from rlhf.types import Request, StopReason

log = logging.getLogger(__name__)

_FIRST_ROW_TOKENS = 64
_HEADROOM = 1.25
_CACHE_TOLERANCE = 0.1  # far beyond the rounding of bf16


@dataclass(eq=False)
class Prefix:
    """The tokens that some rows continue. The first `keep` of them go to the prefix cache, for later requests."""

    token_ids: Integers
    keep: int = 0
    number: int = -1  # its place in the decoder's cache, once it has one


@dataclass(eq=False)
class Row:
    """One response. If its states were dropped on the way, its `prefix` now ends with what it had sampled till then."""

    request: Request
    seed: int
    limit: int
    prefix: Prefix
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: dict[int, Integers] = field(default_factory=dict)  # by the numbers of the tokens that have one
    stop_reason: StopReason | None = None
    has_run_on: bool = False  # past its end, beside other rows

    @cached_property
    def first_position(self) -> int:
        """The position of its first token, which is less than the prompt's length after some models' images."""
        return len(self.request.prompt_ids) + position_shift(self.request.prompt_ids, self.request.images)

    @property
    def max_own_tokens(self) -> int:
        """The most tokens that can follow its prefix."""
        return len(self.request.prompt_ids) + self.limit - len(self.prefix.token_ids)

    @property
    def written(self) -> int:
        """The number of tokens after its prefix that are in the cache. The newest never is."""
        return max(0, len(self.request.prompt_ids) + len(self.token_ids) - len(self.prefix.token_ids) - 1)


class Decoder(Protocol):
    """A model with the KV cache of a batch of rows."""

    is_replayable: bool  # a step launches the same kernels on the same memory, however many tokens are written

    @property
    def overwritten(self) -> Sequence[Tensor]:
        """The tensors that a step both reads and changes. Apart from those, repeating a step does no harm."""

    def prefill(self, running: Sequence[Row], joining: Sequence[Row], on_prompt: Callable[[], object]) -> Tensor:
        """Computes each new prefix once, and returns the first logits of the rows that join the batch.

        Many prompts with images take minutes on a CPU, so `on_prompt` is called after each as a sign of life.
        """

    def keep(self, rows: Sequence[Row], indices: list[int]) -> None:
        """Makes row i continue what was row `indices[i]`, and drops the others, which have ended."""

    def prepare(self, rows: Sequence[Row], size: int, steps: int, has_changed: bool) -> bool:
        """Gets ready for `steps` steps of these rows, padded to `size`. Says whether a step will use other memory."""

    def step(self, tokens: Tensor, positions: Tensor, written: CacheLength) -> Tensor:
        """Appends a token to each row, and returns the logits of the next."""


class SharedPromptDecoder:
    """A decoder that caches each prompt's keys and values once, however many responses continue it.

    Rows may join at any step. What the batch leaves of `max_tokens` goes to the prefix cache. Of recurrent layers,
    each row gets a copy of the state that its prompt ended in.
    """

    def __init__(self, model: LanguageModel, max_tokens: int) -> None:
        self._model = model
        self._max_tokens = max_tokens
        self._kernels = model.paths.kernels
        self._device = model.network.device
        self.is_replayable = self._kernels.decoding == ("triton" if self._device.type == "cuda" else "c")
        self._prefixes = PrefixCache(model.is_recurrent)
        self._recurrent = RowStates()
        self._prefiller = Prefiller(model, self._prefixes)
        self._layers: list[LayerCache] = []
        self._shape = CacheShape(0, 0, 0, 0)
        self._layout: RowLayout | None = None  # None once the cache has moved

    @property
    def overwritten(self) -> Sequence[Tensor]:
        return self._recurrent.tensors

    def prefill(self, running: Sequence[Row], joining: Sequence[Row], on_prompt: Callable[[], object]) -> Tensor:
        prefixes, taken = list(dict.fromkeys(row.prefix for row in joining)), {row.prefix.number for row in running}
        for prefix, number in zip(prefixes, (n for n in itertools.count() if n not in taken), strict=False):
            prefix.number = number
        self._reserve([*running, *joining], len(running) + len(joining), steps=1)
        outputs, images = {}, [image for row in joining for image in row.request.images]
        for index, (states, recurrent, output) in self._prefiller([prefix.token_ids for prefix in prefixes], images):
            on_prompt()
            prefix = prefixes[index]
            self._write_prompt(prefix, states)
            outputs[prefix] = output = output.clone()
            if recurrent:
                own = [place for place, row in enumerate(joining, len(running)) if row.prefix is prefix]
                self._recurrent.write(own, recurrent, self._shape.rows)
            missing = partial(self._prompt_states, prefix, stop=prefix.keep)
            if prefix.keep == len(prefix.token_ids):
                self._prefixes.add(prefix.token_ids, missing, recurrent, output, is_spare=True)
            elif prefix.keep and not recurrent:
                self._prefixes.add(prefix.token_ids[: prefix.keep], missing, {}, None, is_spare=True)
        self._prefixes.shrink(self._max_tokens - self._shape.tokens)
        logits = self._model.logits(torch.stack([outputs[prefix] for prefix in prefixes]))
        indices = {prefix: index for index, prefix in enumerate(prefixes)}
        return logits[torch.tensor([indices[row.prefix] for row in joining], device=self._device)]

    def _write_prompt(self, prefix: Prefix, parts: list[Tensor]) -> None:
        following = len(prefix.token_ids)
        for states in map(self._prefiller.by_layer, parts):
            self._layers = self._layers or [LayerCache(key, value, self._shape) for key, value in states]
            following -= len(states[0][0])
            for layer, (key, value) in zip(self._layers, states, strict=True):
                layer.write_prompt(prefix.number, key, value, following)

    def _reserve(self, rows: Sequence[Row], size: int, steps: int) -> None:
        """Makes the cache large enough. One that has had to grow gets some room to spare, if the limit allows it."""
        least, most = max(row.written for row in rows) + steps, max(row.max_own_tokens for row in rows)
        # Growing a row's room step by step saves touching memory that short responses never need, but costs a graph.
        is_gpu = self._device.type != "cpu"
        own = max(least, most if self.is_replayable and is_gpu else min(most, max(_FIRST_ROW_TOKENS, 2 * least)))
        prompts, longest = 1 + max(row.prefix.number for row in rows), max(len(row.prefix.token_ids) for row in rows)
        if all(needed <= has for needed, has in zip((prompts, longest, size, least), self._shape, strict=True)):
            return
        shape = CacheShape(prompts, longest, size, own)
        if any(needed > has > 0 for needed, has in zip(shape[:3], self._shape, strict=False)):
            ample = CacheShape._make([*(int(_HEADROOM * needed) + 1 for needed in shape[:3]), own])
            shape = ample if ample.tokens + self._prefixes.tokens <= self._max_tokens else shape
        self._shape, self._layout = shape, None
        for layer in self._layers:
            layer.resize(shape)
        self._recurrent.resize(shape.rows)

    def keep(self, rows: Sequence[Row], indices: list[int]) -> None:
        for index in sorted({*range(len(rows))} - {*indices}):
            if (row := rows[index]).request.keeps_cache:
                token_ids = np.array(row.request.prompt_ids + row.token_ids)[: len(row.prefix.token_ids) + row.written]
                recurrent = {} if row.has_run_on else self._recurrent.read(index)
                self._prefixes.add(token_ids, partial(self._row_states, row, index), recurrent, None, is_spare=False)
        self._prefixes.shrink(self._max_tokens - self._shape.tokens)
        self._recurrent.keep(indices)
        if moves := [(new, old) for new, old in enumerate(indices) if new != old and rows[old].written]:
            (new, old), most = torch.tensor(moves, device=self._device).T, max(rows[old].written for _, old in moves)
            for states in (states for layer in self._layers for states in layer.own):
                states[new, :, :most] = states[old, :, :most]

    def _prompt_states(self, prefix: Prefix, start: int, stop: int) -> Tensor:
        """Copies the states of some of a prefix's tokens out of the batch's cache."""
        first = self._shape.prompt_tokens - len(prefix.token_ids)
        columns = slice(first + start, first + stop)
        return _side_by_side([states[prefix.number, :, columns] for layer in self._layers for states in layer.prompts])

    def _row_states(self, row: Row, index: int, start: int) -> Tensor:
        """Copies a row's states, from position `start` of its whole sequence on, out of the batch's cache."""
        length = len(row.prefix.token_ids)
        columns = slice(max(0, start - length), row.written)
        own = _side_by_side([states[index, :, columns] for layer in self._layers for states in layer.own])
        return own if start >= length else torch.cat([self._prompt_states(row.prefix, start, length), own])

    def prepare(self, rows: Sequence[Row], size: int, steps: int, has_changed: bool) -> bool:
        self._reserve(rows, size, steps)
        if not has_changed and self._layout is not None:
            return False
        numbers = [row.prefix.number for row in rows]
        lengths = [1] * (1 + max(numbers))  # a place that is free has a token too, so that its softmax is defined
        for row in rows:
            lengths[row.prefix.number] = len(row.prefix.token_ids)
        layout = RowLayout.of(lengths, numbers + numbers[:1] * (size - len(rows)), self._device)
        if not self.is_replayable or self._layout is None or len(self._layout.prompt) != size:
            self._layout = layout
            return True
        self._layout.prompt.copy_(layout.prompt)  # the kernel that is replayed reads only these two
        self._layout.prompt_length.copy_(layout.prompt_length)
        return False

    def step(self, tokens: Tensor, positions: Tensor, written: CacheLength) -> Tensor:
        layers, layout = iter(self._layers), self._layout
        assert layout is not None

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            return shared_prompt_attention(query, key, value, next(layers), layout, written, options)

        rows = torch.arange(len(tokens), device=self._device)
        states = self._model.packed_states(
            rows, tokens, positions, attend, self._recurrent.step, self._kernels.decoding
        )
        return self._model.logits(states)


def _side_by_side(layers: list[Tensor]) -> Tensor:
    """Joins keys and values of [heads, tokens, width] into states of [tokens, all their widths]."""
    return torch.cat([each.transpose(0, 1).flatten(1) for each in layers], dim=1)


class TransformersCacheDecoder:
    """A decoder that uses the model's own cache, for models that can't use packed attention.

    It takes one prompt at a time, because padding disturbs recurrent layers, and keeps nothing for later turns.
    """

    is_replayable = False
    overwritten: Sequence[Tensor] = ()

    def __init__(self, model: LanguageModel, uses_cache: bool) -> None:
        self._model = model
        self._uses_cache = uses_cache

    def prefill(self, running: Sequence[Row], joining: Sequence[Row], on_prompt: Callable[[], object]) -> Tensor:
        assert not running
        self._sequences = torch.tensor([joining[0].prefix.token_ids.tolist()], device=self._model.network.device)
        self._images = joining[0].request.images
        self._cache: dict[str, Cache] = {}
        logits = self._forward()
        self.keep(joining, [0] * len(joining))
        return logits.expand(len(joining), -1)

    def keep(self, rows: Sequence[Row], indices: list[int]) -> None:
        kept = self._sequences.new_tensor(indices)
        self._sequences = self._sequences[kept]
        for cache in self._cache.values() if indices else ():
            cache.reorder_cache(kept)  # type: ignore[arg-type]

    def prepare(self, rows: Sequence[Row], size: int, steps: int, has_changed: bool) -> bool:
        return False

    def step(self, tokens: Tensor, positions: Tensor, written: CacheLength) -> Tensor:
        self._sequences = torch.cat([self._sequences, tokens[:, None]], dim=1)
        return self._forward()

    def _forward(self) -> Tensor:
        if self._cache:
            return self._run({"input_ids": self._sequences[:, -1:], **self._cache})
        # A model that returns no standard cache is given the whole sequences again.
        if not self._images and len(self._sequences) > 1:
            return self._run({"input_ids": self._sequences})
        logits = []
        for token_ids in self._sequences.tolist():
            with self._model.plain_inputs(token_ids, self._images) as inputs:
                logits.append(self._run(inputs))
        return torch.cat(logits)

    def _run(self, inputs: dict[str, Any]) -> Tensor:
        last = self._sequences.new_tensor([inputs["input_ids"].shape[1] - 1])
        states, output = self._model.run(last, **inputs, use_cache=self._uses_cache)
        # The cache goes back in under the name it came out with, which varies by family and release.
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return self._model.logits(states[:, 0])


def own_cache_works(model: LanguageModel) -> bool:
    """Tells whether the model's own cache gives the right logits when rows are copied and dropped."""
    prefix = Prefix(np.array(probe_groups(model.network)[0].prompt_ids))
    rows, tokens = (
        [Row(Request([], []), 0, 0, prefix)] * 3,
        torch.tensor(prefix.token_ids[:3], device=model.network.device),
    )

    def logits(uses_cache: bool) -> Tensor:
        decoder = TransformersCacheDecoder(model, uses_cache)
        decoder.prefill([], rows, lambda: None)
        decoder.step(tokens, tokens, CacheLength(tokens, 0, is_even=True))
        decoder.keep(rows, [2, 0])
        return decoder.step(tokens[:2], tokens[:2], CacheLength(tokens[:2], 1, is_even=True))

    try:
        if relative_error(logits(uses_cache=True), logits(uses_cache=False)) <= _CACHE_TOLERANCE:
            return True
        reason = "it changes the logits"
    except Exception as error:
        reason = first_line(error)
    log.warning("Generating without this model's cache, which is far slower: %s.", reason.rstrip("."))
    return False
