"""Matrix products by the faster library, whose fp32 accumulators aren't rounded where it can keep them."""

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
    """Autocast's type if it is on."""
    device = states.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else states.dtype


def suits_onednn(weight: Tensor) -> bool:
    """On x86, torch multiplies with MKL, which is slower with few rows than oneDNN on a weight that it has laid out."""
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_FOR_ONEDNN


def prefers_onednn(weight: Tensor) -> bool:
    """For a weight as it lies, and many rows. MKL is then the faster on Intel's processors and the slower on AMD's."""
    return IS_AMD and suits_onednn(weight)


def product(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer without autograd. `weight` may be one that oneDNN has laid out."""
    if weight.is_mkldnn or (prefers_onednn(weight) and states.numel()):
        bias = None if bias is None else bias.contiguous()  # its strides would be ignored
        result: Tensor = torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")
        return result
    return torch.nn.functional.linear(states, weight, bias)


def _keeps_fp32(left: Tensor) -> bool:
    return left.is_cuda and torch.version.hip is None and left.dtype != torch.float32 and left.numel() > 0


def linear_fp32(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For use without autograd. `states` is [tokens, width], of the weight's type."""
    if not _keeps_fp32(states):
        return product(states, weight, None if bias is None else bias.to(states.dtype)).float()
    result = torch.mm(states, weight.T, out_dtype=torch.float32)
    return result if bias is None else result.add_(bias)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is fp32."""
    if _keeps_fp32(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += product(left, right.T)


def write_product_(result: Tensor, left: Tensor, right: Tensor) -> None:
    if result.dtype == left.dtype:
        torch.mm(left, right, out=result)
    elif _keeps_fp32(left):
        torch.mm(left, right, out_dtype=result.dtype, out=result)
    else:
        result.copy_(left @ right)
