"""Expert parallelism: neighbouring ranks each hold a part of every layer's experts (GShard, arXiv:2006.16668).

Each rank routes its own tokens, sends each one to the ranks that hold its experts, and gets the results back. No token
is dropped, so the result is that of one device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from rlhf.errors import UserError
from rlhf.models.experts import ExpertsForward, stacked_weights

_KEY = "strategy.expert_parallel"


def expect_divisible_experts(network: nn.Module, size: int) -> None:
    """Refuses experts that `size` ranks can't share equally. A model without any has nothing to refuse."""
    for name in stacked_weights(network):
        experts: Any = network.get_submodule(name.rpartition(".")[0])
        lengths = {len(weight) for weight in experts.parameters()}
        # transformers gives `has_gate` to the experts that take tokens, indices and weights in its usual way.
        if not hasattr(experts, "has_gate") or lengths != {experts.num_experts}:
            raise UserError(f"{_KEY}: {type(experts).__name__} has a form of its own, which can't be split. Drop it.")
        if experts.num_experts % size:
            raise UserError(f"{_KEY}={size} must divide the model's {experts.num_experts} experts. Change it.")


def parallelize_experts(network: nn.Module, group: ProcessGroup) -> dict[Tensor, int]:
    """Has the experts exchange tokens within `group`. Returns the weights that the caller is to split, by dimension."""
    expect_divisible_experts(network, group.size())
    dims: dict[Tensor, int] = {}
    for module in network.modules():
        if isinstance(forward := module.forward, ExpertsForward):
            count = forward.experts.num_experts // group.size()
            forward.held = slice(group.rank() * count, (group.rank() + 1) * count)
            module.forward = partial(_dispatch, forward, count, group)
            dims |= dict.fromkeys(forward.experts.parameters(), 0)
    return dims


def _dispatch(
    held_experts: Callable[..., Tensor],
    count: int,
    group: ProcessGroup,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Computes what the whole module of experts would, where each rank holds `count` of them."""
    tokens, top_k = top_k_index.shape
    order = top_k_index.flatten().argsort(stable=True)
    sent = top_k_index.flatten().bincount(minlength=count * group.size())
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    sent_sizes, received_sizes = (each.view(-1, count).sum(1).tolist() for each in (sent, received))
    states = _Exchange.apply(hidden_states[order // top_k], sent_sizes, received_sizes, group)  # type: ignore[no-untyped-call]
    chosen = (torch.arange(len(received), device=received.device) % count).repeat_interleave(received)
    # With a row of zeros there is always work, so a rank that got no token still takes part in the backward pass.
    states, chosen = F.pad(states, (0, 0, 0, 1)), F.pad(chosen, (0, 1))[:, None]
    results = held_experts(states, chosen, torch.ones_like(chosen, dtype=top_k_weights.dtype))[:-1]
    returned: Tensor = _Exchange.apply(results, received_sizes, sent_sizes, group)  # type: ignore[no-untyped-call]
    weighted = returned[order.argsort()].view(tokens, top_k, -1) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


class _Exchange(torch.autograd.Function):
    """An all-to-all exchange of so many rows with each rank. The gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]
