"""Context parallelism: several ranks share one packed row, as in DeepSpeed-Ulysses.

The row's tokens are dealt to the ranks in turn. For attention an all-to-all exchanges tokens for heads, so each rank
attends over the whole row with a share of the heads. Their causal work is therefore equal, and segments, windows and
kernels need no change. Tensor parallelism deals the tokens out in the same way, and its layers gather them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from rlhf.kernels.attention import AttentionOptions
from rlhf.types import PackedBatch, TokenScores

_Forward = Callable[[PackedBatch], TokenScores]


def context_parallel_forward(forward: _Forward, group: ProcessGroup, batch: PackedBatch) -> TokenScores:
    return _forward_of_own_tokens(forward, group, batch, partial(_ContextShard, group=group))


def tensor_parallel_forward(forward: _Forward, group: ProcessGroup, batch: PackedBatch) -> TokenScores:
    return _forward_of_own_tokens(forward, group, batch, partial(_TensorShard, whole=batch))


def _forward_of_own_tokens(
    forward: _Forward, group: ProcessGroup, batch: PackedBatch, make_shard: Callable[..., PackedBatch]
) -> TokenScores:
    """Runs `forward` on this rank's tokens, and returns the outputs of the whole row.

    Every rank then computes the same loss, and its backward pass reaches only its own tokens' outputs.
    """
    size, rank = group.size(), group.rank()
    owners = batch.predictors % size
    is_own = owners == rank
    shard = make_shard(
        groups=batch.groups,
        input_ids=_padded(batch.input_ids, 0, size)[rank::size],
        position_ids=_padded(batch.position_ids, batch.position_ids.ndim - 1, size)[..., rank::size],
        segments=batch.segments,
        targets=batch.targets[is_own],
        predictors=batch.predictors[is_own] // size,
        read_head=batch.read_head,
        routes=None if batch.routes is None else _padded(batch.routes, 0, size)[rank::size],
        images=batch.images
        and batch.images._replace(features=_padded(batch.images.features, 0, size, fill=-1)[rank::size]),
    )
    outputs = forward(shard)
    return type(outputs)(*(_all_gather(output, is_own, group) for output in outputs))


def _all_gather(own: Tensor, is_own: Tensor, group: ProcessGroup) -> Tensor:
    """Puts all ranks' outputs in the order of the row's targets. Only this rank's carry a gradient."""
    whole = own.new_zeros(len(is_own), *own.shape[1:]).index_put_((is_own,), own.detach())
    dist.all_reduce(whole, group=group)
    return whole.index_put((is_own,), own)


def _padded(tensor: Tensor, dim: int, multiple: int, fill: int = 0) -> Tensor:
    missing = -tensor.shape[dim] % multiple
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, missing], value=fill) if missing else tensor


@dataclass(frozen=True, kw_only=True)
class _TensorShard(PackedBatch):
    """One rank's tokens of a row. Attention is given all of the row's tokens, with this rank's heads."""

    whole: PackedBatch

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        tokens = len(self.whole.input_ids)  # the rest is padding, which gives all ranks equally many
        return _padded(self.whole.attend(query[:tokens], key[:tokens], value[:tokens], options), 0, len(query))


@dataclass(frozen=True, kw_only=True)
class _ContextShard(PackedBatch):
    """One rank's tokens of a packed row. The segments still describe the whole row."""

    group: ProcessGroup

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        size, heads, key_heads = self.group.size(), query.shape[1], key.shape[1]
        # As few copies of each key head as give every rank whole ones. Failing that, heads of zeros fill up.
        most = heads // key_heads
        copies = next((n for n in range(1, most) if most % n == 0 and key_heads * n % size == 0), most)
        if copies > 1:
            key, value = (states.repeat_interleave(copies, dim=1) for states in (key, value))
        if options.sinks is not None:
            own = _padded(options.sinks, 0, size).view(size, -1)[self.group.rank()]
            options = replace(options, sinks=own)
        attended = super().attend(self._shard_heads(query), self._shard_heads(key), self._shard_heads(value), options)
        return self._shard_tokens(attended)[:, :heads]

    def _shard_heads(self, states: Tensor) -> Tensor:
        """Exchanges [own tokens, heads, width] for [tokens, own heads, width]."""
        size = self.group.size()
        received = _all_to_all(_padded(states, 1, size).unflatten(1, (size, -1)).transpose(0, 1), self.group)
        return received.transpose(0, 1).flatten(0, 1)[: sum(self.segments.query_lengths)]

    def _shard_tokens(self, states: Tensor) -> Tensor:
        """Exchanges [tokens, own heads, width] for [own tokens, heads, width]."""
        size = self.group.size()
        received = _all_to_all(_padded(states, 0, size).unflatten(0, (-1, size)).transpose(0, 1), self.group)
        return received.transpose(0, 1).flatten(1, 2)


def _all_to_all(slices: Tensor, group: ProcessGroup) -> Tensor:
    """Sends slice i to rank i, and returns the slices received. The gradient goes back by the same exchange."""
    received: Tensor = _AllToAll.apply(slices, group)  # type: ignore[no-untyped-call]
    return received


class _AllToAll(torch.autograd.Function):
    """An all-to-all exchange that autograd can differentiate."""

    @staticmethod
    def forward(ctx: Any, slices: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        sent = slices.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None
