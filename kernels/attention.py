"""Causal attention over a flat row of tokens, described as segments rather than by a square mask."""

import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from . import attention_c
from .attention_cpu import Block, block_attention
from .attention_sinks import varlen_with_sinks

LARGE_MASK_ELEMENTS = 1 << 22
# benchmarks/gpu.py runs on whatever torch a GPU machine has, and older ones take grouped heads unasked.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@dataclass(frozen=True)
class AttentionOptions:
    """The settings of one layer's attention. A window counts the query's own token.

    `sinks` has a score for each head, which takes part in the softmax like that of a key whose value is zero.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    backend: str = "torch"
    sinks: Tensor | None = None
    sees_whole_images: bool = False  # whether an image's tokens also attend to its later ones

    def suits_cpu_kernel(self, key: Tensor, value: Tensor, most_keys: int) -> bool:
        """Tells whether torch's fused CPU kernel, which has no soft cap or window, can compute this attention."""
        is_plain = self.softcap is None and (self.window is None or self.window >= most_keys)
        return is_plain and key.is_cpu and key.shape[-1] == value.shape[-1]

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap

    def softmax(self, scores: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Returns each key's share. Viewed as `shape`, the sinks broadcast against the scores."""
        if self.sinks is None:
            return scores.softmax(-1)
        return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(self.sinks.float().view(shape))).exp()


@dataclass(frozen=True)
class Segments:
    """Runs of queries that tile the row, each with the indices of its keys.

    A segment's keys are a whole sequence so far, in order, and its queries are the last of them. This is the layout of
    a variable-length flash-attention call, whose causal mask is also aligned to the end. `follows` has the index
    of the key before each segment's first query. `image_runs` has the places of each run of an image's tokens, and the
    indices of the keys up to its end.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    key_indices: Tensor
    follows: list[int] = field(default_factory=list)
    image_runs: list[tuple[range, Tensor]] = field(default_factory=list)
    _masks: dict[tuple[int, int, int | None, torch.dtype, bool], Tensor] = field(default_factory=dict, compare=False)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor, int, int]:
        """The arguments of a variable-length call: where the segments' queries and keys start, and the most of each."""
        starts = [list(accumulate(lengths, initial=0)) for lengths in (self.query_lengths, self.key_lengths)]
        queries, keys = (
            torch.tensor(each, dtype=torch.int32).to(self.key_indices.device, non_blocking=True) for each in starts
        )
        return queries, keys, max(self.query_lengths), max(self.key_lengths)

    @cached_property
    def blocks(self) -> list[Block]:
        """The segments as blocks for the CPU's kernel.

        First comes each segment on itself, and then each run of earlier keys with all the neighbouring segments that
        read it.
        """
        rows = [slice(*ends) for ends in pairwise(accumulate(self.query_lengths, initial=0))]
        readers: dict[tuple[int, int], list[slice]] = defaultdict(list)
        for row, keys in zip(rows, self.key_indices.split(self.key_lengths), strict=True):
            earlier = keys[: len(keys) - (row.stop - row.start)]
            for run in earlier.tensor_split((earlier.diff() != 1).nonzero()[:, 0] + 1) if len(earlier) else ():
                spans = readers[int(run[0]), int(run[-1]) + 1]
                spans.append(slice(spans.pop().start, row.stop) if spans and spans[-1].stop == row.start else row)
        shared = [Block(span, slice(*run)) for run, spans in readers.items() for span in spans]
        return [*(Block(row, row) for row in rows), *shared]

    def mask(self, queries: int, keys: int, window: int | None, dtype: torch.dtype, is_causal: bool = True) -> Tensor:
        """Returns an additive mask, which is shared by all layers and by segments of one shape."""
        shape = (queries, keys, window, dtype, is_causal)
        if shape not in self._masks:
            visible = torch.ones(queries, keys, dtype=torch.bool, device=self.key_indices.device)
            if is_causal:
                visible.tril_(keys - queries)
            if window is not None:
                visible.triu_(keys - queries - window + 1)
            self._masks[shape] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._masks[shape]


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attends within each segment. All tensors are [tokens, heads, width]; keys and values may have fewer heads."""
    attended = _causal_attention(query, key, value, segments, options)
    if not (options.sees_whole_images and segments.image_runs):
        return attended
    # No kernel lets some queries look ahead, so those of images are computed again, and take the causal ones' place.
    runs, keys = zip(*segments.image_runs, strict=True)
    places = torch.cat([torch.arange(run.start, run.stop, device=query.device) for run in runs])
    key, value = (states.index_select(0, torch.cat(keys)) for states in (key, value))
    lengths = list(map(len, runs)), list(map(len, keys))
    again = _attend_one_by_one(query.index_select(0, places), key, value, lengths, segments, options, is_causal=False)
    return attended.index_copy(0, places, again.to(attended.dtype))


def _causal_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    if options.backend == "c":
        query_starts, key_starts, _, most_keys = segments.bounds
        layer = min(options.window or most_keys, most_keys), options.scale, options.softcap or 0.0
        settings = attention_c.RowSettings(query_starts, key_starts, segments.key_indices, *layer)
        return attention_c.attend(query, key, value, options.sinks, settings)
    if options.backend == "torch" and options.suits_cpu_kernel(key, value, max(segments.key_lengths)):
        return block_attention(query, key, value, segments.blocks, options.scale, options.sinks)
    # One gather, then splits: indexing per segment would make a row-sized gradient for each.
    key, value = (states.index_select(0, segments.key_indices) for states in (key, value))
    if options.backend != "torch":
        return _attend_varlen(query, key, value, segments, options)
    return _attend_one_by_one(query, key, value, (segments.query_lengths, segments.key_lengths), segments, options)


def _attend_one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: tuple[list[int], list[int]],
    segments: Segments,
    options: AttentionOptions,
    is_causal: bool = True,
) -> Tensor:
    """Attends in plain torch, with one call for each run of queries and of keys that `lengths` gives."""

    def split(states: Tensor, sizes: list[int]) -> list[Tensor]:
        return [part.transpose(0, 1)[None] for part in states.split(sizes)]

    parts = zip(split(query, lengths[0]), split(key, lengths[1]), split(value, lengths[1]), strict=True)
    results = (_attend_one_segment(*part, segments, options, is_causal) for part in parts)
    return torch.cat([result.squeeze(0).transpose(0, 1) for result in results])


def _attend_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    """Attends over all segments in one call of torch's or flash-attn's variable-length kernel."""
    window = (-1 if options.window is None else options.window - 1, 0)
    if options.backend == "varlen":
        if options.softcap is not None:
            raise NotImplementedError("it has no soft cap, as flash-attn has")
        if options.sinks is not None:
            return varlen_with_sinks(query, key, value, options.sinks, segments.bounds, options.scale, window)
        attended = varlen_attn(
            query, key, value, *segments.bounds, scale=options.scale, window_size=window, **_GROUPED_HEADS
        )
    elif options.sinks is not None:
        raise NotImplementedError("it has no attention sinks, as varlen has")
    else:
        from flash_attn import flash_attn_varlen_func

        attended = flash_attn_varlen_func(
            *(query, key, value, *segments.bounds),
            softmax_scale=options.scale,
            causal=True,
            window_size=window,
            softcap=options.softcap or 0.0,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
    assert isinstance(attended, Tensor)
    return attended


def _attend_one_segment(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions, is_causal: bool
) -> Tensor:
    """Attends in plain torch, on [1, heads, tokens, width]."""
    queries, keys = query.shape[2], key.shape[2]
    window = options.window if options.window is not None and options.window < keys else None
    # A long response's mask would grow with its square. Queries of zeros in the prompt's place need none.
    is_long = queries * keys > LARGE_MASK_ELEMENTS and 4 * queries >= keys
    is_fused = options.softcap is None and options.sinks is None
    if (queries == keys or is_long) and window is None and is_fused and is_causal:
        square = F.pad(query, (0, 0, keys - queries, 0)) if queries < keys else query
        attended = F.scaled_dot_product_attention(
            square, key, value, is_causal=True, scale=options.scale, enable_gqa=True
        )
        return attended[:, :, keys - queries :] if queries < keys else attended
    mask = segments.mask(queries, keys, window, value.dtype, is_causal)
    if not is_fused or query.device.type != "cpu":
        # Only the CPU's fused kernel takes grouped heads together with a mask.
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    if is_fused:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=options.scale, enable_gqa=True)
    scores = options.cap((query @ key.mT).float() * options.scale) + mask
    return options.softmax(scores, (-1, 1, 1)).to(value.dtype) @ value
