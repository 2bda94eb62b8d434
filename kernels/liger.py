"""Liger's kernels, called so that they overwrite nothing which autograd or a checkpointed layer still needs."""

import torch
from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

from .head import LogitTransform
from .matmul import compute_dtype


def logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, dtype: torch.dtype
) -> Tensor:
    """Returns the targets' log-probs. Liger's loss has a soft cap but no scale, so the scale goes into its inputs."""
    states = (hidden * transform.scale).to(dtype)
    offsets = None if bias is None else (bias * transform.scale).to(dtype)
    unweighted = (None, -100, 0.0, 0.0)
    losses: Tensor = LigerFusedLinearCrossEntropyFunction.apply(
        states, weight.to(dtype), targets, offsets, *unweighted, "none", transform.softcap, False, torch.float32
    )[0]
    return -losses.float()


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Normalises, and multiplies by `offset + weight`. The result has autocast's type, which saves later casts."""
    in_fp32, in_place = "gemma", False
    normed: Tensor = LigerRMSNormFunction.apply(
        states.to(compute_dtype(states)), weight, epsilon, offset, in_fp32, in_place
    )
    return normed


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Applies RoPE to [rows, heads, tokens, width]. `cos` and `sin` follow the position ids, and may be narrower."""
    rows, _, tokens, width = query.shape
    flat = (states.transpose(1, 2).reshape(rows * tokens, 1, -1, width) for states in (query, key))
    tables = (table.expand(rows, -1, -1).flatten(0, 1) for table in (cos, sin))
    query, key = (
        states.view(rows, tokens, -1, width).transpose(1, 2)
        for states in LigerStridedRopeFunction.apply(*flat, *tables, cos.shape[-1], 0)
    )
    return query, key


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns silu(gate) * up."""
    gated: Tensor = LigerSiLUMulFunction.apply(gate, up)
    return gated
