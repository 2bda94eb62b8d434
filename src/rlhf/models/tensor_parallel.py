"""Tensor parallelism: neighbouring ranks each hold a part of the heads of attention, and of the width of an MLP.

This is Megatron's scheme with sequence parallelism (Korthikanti et al., 2022, arXiv:2205.05198). The ranks share a row,
and outside attention and the MLP each has only its own tokens, so embeddings, norms and the fused head need no change.
Such a block gathers all tokens, computes with its part of the matrices, and sends each rank the sum for its tokens.
Which matrices to split, and along which side, is read from the plan that transformers has for the family.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from rlhf.errors import UserError, first_line
from rlhf.models import rounding
from rlhf.models.multimodal import text_decoder

_KEY = "strategy.tensor_parallel"
_STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce"}
_TOLERANCE = 1e-3  # only the order of a sum changes

Block = dict[str, str]  # the style of each of a block's children, by name


def split_blocks(network: PreTrainedModel, size: int) -> dict[nn.Module, Block]:
    """Returns the blocks that `size` ranks can share, and refuses a model if any attention isn't among them."""
    decoder, config = text_decoder(network).base_model, network.config.get_text_config()
    plan, planned = getattr(config, "base_model_tp_plan", None) or {}, defaultdict[nn.Module, Block](dict)
    for name, _ in decoder.named_modules():
        if style := plan.get(re.sub(r"\b\d+\b", "*", name)):
            parent, _, child = name.rpartition(".")
            planned[decoder.get_submodule(parent)][child] = style
    blocks = {
        module: block for module, block in planned.items() if {"colwise", "rowwise"} <= {*block.values()} <= _STYLES
    }
    attentions = [module for module in decoder.modules() if type(module).__name__.endswith("Attention")]
    if not attentions or not all(module in blocks for module in attentions):
        raise UserError(
            f"{_KEY}: transformers has no plan that splits the attention of this {config.model_type} by heads. "
            "Use strategy.context_parallel."
        )
    if (heads := getattr(config, "num_key_value_heads", None) or config.num_attention_heads) % size:
        raise UserError(f"{_KEY}={size} must divide the model's {heads} key-value heads. Lower it.")
    return {
        module: block
        for module, block in blocks.items()
        if all(weight.shape[dim] % size == 0 for _, weight, dim in _split_weights(module, block))
    }


def _split_weights(module: nn.Module, block: Block) -> Iterator[tuple[str, Tensor, int]]:
    """Yields each of a block's weights that is split, with the dimension. Of LoRA's two matrices only one is."""
    for child, style in block.items():
        for name, weight in module.get_submodule(child).named_parameters(child):
            if style == "colwise" and ".lora_A." not in name:
                yield name, weight, 0
            elif style == "rowwise" and ".lora_B." not in name and weight.ndim == 2:
                yield name, weight, 1


def _with_shared_bias(module: nn.Module, block: Block) -> dict[str, nn.Linear]:
    """Returns the layers with a bias whose outputs are summed over the ranks. Each rank adds a share of it."""
    children = (module.get_submodule(child).named_modules(prefix=child) for child in block if block[child] == "rowwise")
    linears = {name: part for named in children for name, part in named if isinstance(part, nn.Linear)}
    return {name: linear for name, linear in linears.items() if linear.bias is not None}


@torch.no_grad()
def expect_parts_to_add_up(network: PreTrainedModel, size: int, run: Any) -> None:
    """Refuses a model unless, in the pass that `run()` makes, each block's parts add up to the block's own output."""

    def compare(block: Block, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if module in comparing:
            return
        comparing.append(module)
        biases = {f"{name}.bias": linear.bias / size for name, linear in _with_shared_bias(module, block).items()}
        parts = []
        for rank in range(size):
            own = {name: weight.chunk(size, dim)[rank] for name, weight, dim in _split_weights(module, block)}
            parts.append(_main_output(torch.func.functional_call(module, own | biases, args, kwargs)))
        comparing.pop()
        if not rounding.relative_error(torch.stack(parts).sum(0), _main_output(output)) <= _TOLERANCE:
            raise ValueError(f"the parts of {type(module).__name__} don't add up to the whole")

    comparing: list[nn.Module] = []
    with ExitStack() as hooks:
        for module, block in split_blocks(network, size).items():
            hooks.enter_context(module.register_forward_hook(partial(compare, block), with_kwargs=True))
        try:
            run()
        except Exception as error:
            raise UserError(
                f"{_KEY}: this model computes something else when it is split: {first_line(error)}\n"
                "Use strategy.context_parallel."
            ) from error


def _main_output(output: Any) -> Tensor:
    found: Tensor = output[0] if isinstance(output, tuple) else output
    return found


def parallelize_blocks(network: PreTrainedModel, group: ProcessGroup) -> dict[Tensor, int]:
    """Has the blocks exchange tokens within `group`. Returns the weights that the caller is to split, by dimension."""
    dims: dict[Tensor, int] = {}
    for module, block in split_blocks(network, group.size()).items():
        module.register_forward_pre_hook(partial(_gather_inputs, group), with_kwargs=True)
        module.register_forward_hook(partial(_scatter_output, group))
        for linear in _with_shared_bias(module, block).values():
            linear.forward = partial(_linear_with_share_of_bias, linear, group.size())  # type: ignore[method-assign]
        dims |= {weight: dim for _, weight, dim in _split_weights(module, block)}
    return dims


def _linear_with_share_of_bias(linear: nn.Linear, size: int, states: Tensor) -> Tensor:
    return F.linear(states, linear.weight, linear.bias / size)


def _gather_inputs(group: ProcessGroup, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Gives a block the states and the positions of all ranks' tokens."""

    def gathered(value: Any, dim: int = -2) -> Any:
        if isinstance(value, tuple):
            return tuple(map(gathered, value))
        return _GatherTokens.apply(value, dim, group) if isinstance(value, Tensor) else value  # type: ignore[no-untyped-call]

    dims = {"hidden_states": -2, "position_embeddings": -2, "position_ids": -1}
    return gathered(args), kwargs | {name: gathered(kwargs[name], dim) for name, dim in dims.items() if name in kwargs}


def _scatter_output(group: ProcessGroup, _: nn.Module, __: Any, output: Any) -> Any:
    own = _ScatterTokens.apply(_main_output(output), -2, group)  # type: ignore[no-untyped-call]
    return (own, *output[1:]) if isinstance(output, tuple) else own


def _all_gather(own: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """Puts the tokens back in the row's order, in which the ranks take turns. `dim` counts from the end."""
    whole = own.new_empty(group.size(), *own.shape)
    dist.all_gather_single(whole.flatten(0, 1), own.contiguous(), group=group)
    return whole.movedim(0, dim).flatten(dim - 1, dim)


def _reduce_scatter(whole: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    by_rank = whole.unflatten(dim, (-1, group.size())).movedim(dim, 0).contiguous()
    own = torch.empty_like(by_rank[0])
    dist.reduce_scatter_single(own, by_rank.flatten(0, 1), group=group)
    return own


class _GatherTokens(torch.autograd.Function):
    """Gathers all ranks' tokens. A token's gradient is the sum of what each rank finds for it."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, dim: int, group: ProcessGroup) -> Tensor:
        ctx.place = dim, group
        return _all_gather(own, dim, group).detach()  # autograd lets nobody edit a view that is made here

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _reduce_scatter(gradient, *ctx.place), None, None


class _ScatterTokens(torch.autograd.Function):
    """Sums the ranks' partial results, and gives each rank its own tokens."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int, group: ProcessGroup) -> Tensor:
        ctx.place = dim, group
        return _reduce_scatter(whole, dim, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _all_gather(gradient, *ctx.place), None, None
