"""One packed row over several ranks.

The ranks take its tokens in turn. For attention they trade tokens for heads, so each attends over the whole row with
a share of the heads. Their causal work is therefore equal, and segments, windows and kernels need no change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from rlhf.kernels.attention import AttentionOptions
from rlhf.types import PackedBatch, TokenScores


def run_split(forward: Callable[[PackedBatch], TokenScores], batch: PackedBatch, group: ProcessGroup) -> TokenScores:
    """Every rank gets the whole row's outputs, and its backward pass takes the gradient of its own part."""
    size, context_rank = group.size(), group.rank()
    owners = batch.predictors % size
    mine = owners == context_rank
    part = _Part(
        groups=batch.groups,
        input_ids=_padded(batch.input_ids, 0, size)[context_rank::size],
        position_ids=_padded(batch.position_ids, 0, size)[context_rank::size],
        segments=batch.segments,
        targets=batch.targets[mine],
        predictors=batch.predictors[mine] // size,
        read_head=batch.read_head,
        group=group,
    )
    outputs = forward(part)
    return type(outputs)(*(_joined(output, mine, group) for output in outputs))


def _joined(own: Tensor, mine: Tensor, group: ProcessGroup) -> Tensor:
    whole = own.new_zeros(len(mine), *own.shape[1:]).index_put_((mine,), own.detach())
    dist.all_reduce(whole, group=group)
    return whole.index_put((mine,), own)


def _padded(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    missing = -tensor.shape[dim] % multiple
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, missing]) if missing else tensor


@dataclass(frozen=True, kw_only=True)
class _Part(PackedBatch):
    """One rank's tokens. The segments still describe the whole row."""

    group: ProcessGroup

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        size, heads, key_heads = self.group.size(), query.shape[1], key.shape[1]
        # As few copies of each key head as give every rank whole ones. Failing that, heads of zeros fill up.
        most = heads // key_heads
        copies = next((n for n in range(1, most) if most % n == 0 and key_heads * n % size == 0), most)
        if copies > 1:
            key, value = (states.repeat_interleave(copies, dim=1) for states in (key, value))
        attended = super().attend(self._by_heads(query), self._by_heads(key), self._by_heads(value), options)
        return self._by_tokens(attended)[:, :heads]

    def _by_heads(self, states: Tensor) -> Tensor:
        """[own tokens, heads, width] to [tokens, own heads, width]."""
        size = self.group.size()
        received = _trade(_padded(states, 1, size).unflatten(1, (size, -1)).transpose(0, 1), self.group)
        return received.transpose(0, 1).flatten(0, 1)[: sum(self.segments.query_lengths)]

    def _by_tokens(self, states: Tensor) -> Tensor:
        size = self.group.size()
        received = _trade(_padded(states, 0, size).unflatten(0, (-1, size)).transpose(0, 1), self.group)
        return received.transpose(0, 1).flatten(1, 2)


def _trade(slices: Tensor, group: ProcessGroup) -> Tensor:
    """Sends slice i to rank i, and returns the slices received. It is its own inverse."""
    received: Tensor = _Trade.apply(slices, group)  # type: ignore[no-untyped-call]
    return received


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slices: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        sent = slices.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _trade(gradient, ctx.group), None
