"""Matrix products whose fp32 accumulators aren't rounded to the operands' type, where the library can keep them."""

import torch
from torch import Tensor


def compute_dtype(states: Tensor) -> torch.dtype:
    """Autocast's type if it is on."""
    device = states.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else states.dtype


def _keeps_fp32(left: Tensor) -> bool:
    return left.is_cuda and torch.version.hip is None and left.dtype != torch.float32 and left.numel() > 0


def linear_fp32(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For use without autograd. `states` is [tokens, width], of the weight's type."""
    if not _keeps_fp32(states):
        return torch.nn.functional.linear(states, weight, None if bias is None else bias.to(states.dtype)).float()
    product = torch.mm(states, weight.T, out_dtype=torch.float32)
    return product if bias is None else product.add_(bias)


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is fp32."""
    if _keeps_fp32(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total += left @ right


def write_product_(result: Tensor, left: Tensor, right: Tensor) -> None:
    if result.dtype == left.dtype:
        torch.mm(left, right, out=result)
    elif _keeps_fp32(left):
        torch.mm(left, right, out_dtype=result.dtype, out=result)
    else:
        result.copy_(left @ right)
