"""Matrix products that use the faster library on a CPU, and on a GPU return their fp32 accumulators unrounded."""

import os

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
IS_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # no processor of Intel's has it
SMALLEST_FOR_ONEDNN = 1 << 16  # elements of a weight; it compiles a kernel for each new shape
# Nearly every pass has a new shape, and the 1,024 that these caches would keep take 0.8 GB.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def compute_dtype(states: Tensor) -> torch.dtype:
    """Returns autocast's type if autocast is on, and otherwise the tensor's own."""
    device = states.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else states.dtype


def suits_onednn(weight: Tensor, dtype: torch.dtype) -> bool:
    """Tells whether a weight is worth reordering for oneDNN as `dtype`, which on x86 pays when there are few rows."""
    if not (_HAS_ONEDNN and weight.is_cpu and weight.numel() >= SMALLEST_FOR_ONEDNN):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def prefers_onednn(weight: Tensor) -> bool:
    """Tells whether oneDNN beats torch's MKL for a weight that isn't reordered: in fp32 on AMD, but not on Intel."""
    return IS_AMD and weight.dtype == torch.float32 and suits_onednn(weight, weight.dtype)


def product(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes a linear layer without autograd. `weight` may be one that oneDNN has reordered."""
    if weight.is_mkldnn or (prefers_onednn(weight) and states.numel()):
        bias = None if bias is None else bias.contiguous()  # its strides would be ignored
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")
        return result
    return torch.nn.functional.linear(states, weight, bias)


def _keeps_fp32(left: Tensor) -> bool:
    """Tells whether torch can multiply this half-precision tensor straight into an fp32 result."""
    return left.is_cuda and torch.version.hip is None and left.dtype != torch.float32 and left.numel() > 0


def linear_fp32(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes a linear layer to fp32, without autograd. `states` is [tokens, width], of the weight's type."""
    if not _keeps_fp32(states):
        return product(states, weight, None if bias is None else bias.to(states.dtype)).float()
    result = torch.mm(states, weight.T, out_dtype=torch.float32)
    return result if bias is None else result.add_(bias)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the fp32 tensor `total`."""
    if _keeps_fp32(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += product(left, right.T) if prefers_onednn(right) else left @ right


def write_product_(result: Tensor, left: Tensor, right: Tensor) -> None:
    """Writes `left @ right` into `result`, which may have another type."""
    if prefers_onednn(right):
        result.copy_(product(left, right.T))
    elif result.dtype == left.dtype:
        torch.mm(left, right, out=result)
    elif _keeps_fp32(left):
        torch.mm(left, right, out_dtype=result.dtype, out=result)
    else:
        result.copy_(left @ right)
