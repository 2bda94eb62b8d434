# mypy: allow-untyped-decorators
"""The fused head in Triton, which holds logits only as tiles in registers.

The forward pass never stores them, and the backward pass stores only one slice's gradient.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .head import BackwardInputs, SliceKernel, SoftmaxStats, VocabSlice


class Tile(NamedTuple):
    """The block sizes and launch options of the kernels."""

    TOKENS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


# Chosen by rule rather than by timing: another tile adds in another order, and a resumed run must not differ.
TILES = {"hopper": Tile(128, 256, 64, 8, 4), "half": Tile(128, 128, 32, 8, 3), "fp32": Tile(64, 64, 32, 4, 2)}

# Below any logit, yet finite, so that a difference of two is never NaN.
_LOWEST = tl.constexpr(-1e30)


def _tile_for(hidden: Tensor) -> Tile:
    if hidden.dtype == torch.float32:
        return TILES["fp32"]
    is_hopper = hidden.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(hidden.device)[0] == 9
    return TILES["hopper" if is_hopper else "half"]


@triton.jit
def soft_cap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    return cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)


@triton.jit
def _logits(
    hidden: tl.tensor, hidden_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, token: tl.tensor,
    column: tl.tensor, tokens: tl.tensor, columns: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Computes a tile of transformed logits. Places past an edge repeat its last row, which spares the loop a mask."""
    token, column, depth = tl.minimum(token, tokens - 1), tl.minimum(column, columns - 1), tl.arange(0, DEPTH)
    left = hidden + token.to(tl.int64)[:, None] * hidden_stride + depth[None, :]
    right = weight + column.to(tl.int64)[None, :] * WIDTH + depth[:, None]
    logits = tl.zeros((token.shape[0], column.shape[0]), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            states, rows = tl.load(left), tl.load(right)
        else:
            states = tl.load(left, depth[None, :] < WIDTH - start, 0.0)
            rows = tl.load(right, depth[:, None] < WIDTH - start, 0.0)
        logits = tl.dot(states, rows, logits, input_precision="ieee")
        left += DEPTH
        right += DEPTH
    if bias is not None:
        logits += tl.load(bias + column).to(tl.float32)[None, :]
    logits *= scale
    if cap is not None:
        logits = soft_cap(logits, cap)
    return logits


@triton.jit(do_not_specialize=["tokens", "columns", "first"])
def add_to_totals(
    hidden: tl.tensor, hidden_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, targets: tl.tensor,
    tokens: tl.tensor, columns: tl.tensor, first: tl.tensor, scale: tl.tensor, cap: tl.tensor, peaks: tl.tensor,
    masses: tl.tensor, moments: tl.tensor, chosen: tl.tensor,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one slice's logits to the running sums of `SoftmaxStats`.

    Each tile of a slice's columns, or lane, has sums of its own, so no two programs write one address.
    """
    lanes = tl.cdiv(columns, COLUMNS)
    lane = tl.program_id(0) % lanes
    token = tl.program_id(0) // lanes * TOKENS + tl.arange(0, TOKENS)
    column = lane * COLUMNS + tl.arange(0, COLUMNS)
    logits = _logits(hidden, hidden_stride, weight, bias, token, column, tokens, columns, scale, cap, WIDTH, DEPTH)
    logits = tl.where(column[None, :] < columns, logits, _LOWEST)

    is_token, own = token < tokens, lane.to(tl.int64) * tokens + token
    target = (tl.load(targets + token, is_token, -1) - first).to(tl.int32)
    is_here = is_token & (target >= lane * COLUMNS) & (target < tl.minimum(columns, (lane + 1) * COLUMNS))
    tl.store(chosen + token, tl.sum(tl.where(column[None, :] == target[:, None], logits, 0.0), 1), is_here)

    old_peak, old_mass = tl.load(peaks + own, is_token, 0.0), tl.load(masses + own, is_token, 0.0)
    peak = tl.maximum(old_peak, tl.max(logits, 1))
    drop, below = old_peak - peak, logits - peak[:, None]
    shares = tl.exp(below)
    moment = (tl.load(moments + own, is_token, 0.0) + drop * old_mass) * tl.exp(drop) + tl.sum(shares * below, 1)
    mass = old_mass * tl.exp(drop) + tl.sum(shares, 1)
    tl.debug_barrier()  # other warps may still have to read what this one overwrites
    tl.store(peaks + own, peak, is_token)
    tl.store(masses + own, mass, is_token)
    tl.store(moments + own, moment, is_token)


@triton.jit(do_not_specialize=["tokens", "columns", "first"])
def write_gradient(
    hidden: tl.tensor, hidden_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor, targets: tl.tensor,
    tokens: tl.tensor, columns: tl.tensor, first: tl.tensor, scale: tl.tensor, cap: tl.tensor, normalisers: tl.tensor,
    entropies: tl.tensor, logprob_grads: tl.tensor, entropy_grads: tl.tensor, gradient: tl.tensor,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradient of one slice's logits to `gradient`, which must be a whole number of tiles wide."""
    lanes = tl.cdiv(columns, COLUMNS)
    token = tl.program_id(0) // lanes * TOKENS + tl.arange(0, TOKENS)
    column = tl.program_id(0) % lanes * COLUMNS + tl.arange(0, COLUMNS)
    logits = _logits(hidden, hidden_stride, weight, bias, token, column, tokens, columns, scale, cap, WIDTH, DEPTH)

    is_token = token < tokens
    target = (tl.load(targets + token, is_token, -1) - first).to(tl.int32)
    logprobs = logits - tl.load(normalisers + token, is_token, 0.0)[:, None]
    upstream = tl.load(logprob_grads + token, is_token, 0.0)[:, None] * scale
    factor = upstream
    if entropy_grads is not None:
        surprise = logprobs + tl.load(entropies + token, is_token, 0.0)[:, None]
        factor = upstream + tl.load(entropy_grads + token, is_token, 0.0)[:, None] * scale * surprise
    grad = tl.where(column[None, :] == target[:, None], upstream, 0.0) - tl.exp(logprobs) * factor
    if cap is not None:
        grad *= 1 - (logits / cap) * (logits / cap)
    place = token.to(tl.int64)[:, None] * (lanes * COLUMNS) + column[None, :]
    tl.store(gradient + place, grad.to(gradient.dtype.element_ty), is_token[:, None])


class TritonSliceKernel(SliceKernel):
    """Does the work of `SliceKernel` with one kernel launch for each slice."""

    def softmax_stats(self, hidden: Tensor, slices: Iterator[VocabSlice], targets: Tensor) -> SoftmaxStats:
        lanes = triton.cdiv(self.width, _tile_for(hidden).COLUMNS)
        masses, moments = hidden.new_zeros((2, lanes, len(hidden)), dtype=torch.float32)
        peaks = torch.full_like(masses, _LOWEST.value)
        chosen = torch.full_like(masses[0], torch.nan)
        for part in slices:
            self._launch(add_to_totals, hidden, part, targets, peaks, masses, moments, chosen)
        peak = peaks.amax(0)
        drop = peaks - peak
        return SoftmaxStats(peak, (masses * drop.exp()).sum(0), ((moments + drop * masses) * drop.exp()).sum(0), chosen)

    def logit_gradient(self, hidden: Tensor, part: VocabSlice, targets: Tensor, saved: BackwardInputs) -> Tensor:
        side = _tile_for(hidden).COLUMNS
        gradient = hidden.new_empty(len(hidden), triton.cdiv(len(part.rows), side) * side)
        self._launch(write_gradient, hidden, part, targets, *saved, gradient)
        return gradient[:, : len(part.rows)]

    def _launch(self, kernel: Any, hidden: Tensor, part: VocabSlice, targets: Tensor, *rest: Tensor | None) -> None:
        tile, (tokens, width), columns = _tile_for(hidden), hidden.shape, len(part.rows)
        hidden = hidden if hidden.stride(1) == 1 else hidden.contiguous()
        rows, bias, ids, *others = (
            None if tensor is None else tensor.contiguous() for tensor in (part.rows, part.bias, targets, *rest)
        )
        programs = triton.cdiv(tokens, tile.TOKENS) * triton.cdiv(columns, tile.COLUMNS)
        with torch.cuda.device_of(hidden):
            kernel[(programs,)](
                *(hidden, hidden.stride(0), rows, bias, ids, tokens, columns, part.span.start),
                *(self.transform.scale, self.transform.softcap, *others),
                WIDTH=width,
                **tile._asdict(),
            )
