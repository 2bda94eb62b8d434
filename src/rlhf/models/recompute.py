"""Gradient checkpointing. transformers' own switch works only in training mode, which would turn dropout on."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.attention.varlen
from torch import nn
from torch.utils.checkpoint import (
    SelectiveCheckpointContext,
    checkpoint,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)

from rlhf.types import Recomputation

# Under "long", a pass isn't recomputed while layers * tokens * width is at most this: 3 to 5 GB of activations.
MOST_KEPT = 54_000_000

_aten = torch.ops.aten
_SAVED_OPERATORS = {
    _aten.mm.default,
    _aten.addmm.default,
    *([torch.ops.mkldnn._linear_pointwise.default] if torch.backends.mkldnn.is_available() else []),
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.torch_attn._varlen_attn.default,
}


class EditedInPlace(Exception):
    """A layer overwrites a result that selective checkpointing keeps, so recomputing would edit it twice."""


def recomputation_for(
    setting: bool | Literal["auto", "selective"], device: torch.device, is_packed: bool
) -> Recomputation:
    """Resolves `model.gradient_checkpointing=auto`: whole layers on a GPU, and on a CPU only in long passes.

    Without packed attention a layer sees one sequence and can't tell how long the pass is, so a CPU is then selective.
    """
    if setting != "auto":
        return setting
    return True if device.type != "cpu" else "long" if is_packed else "selective"


def recompute(layer: nn.Module, recomputation: Recomputation, layers: int) -> None:
    """Sets whether a layer, in a model that has `layers` of them, recomputes its activations in backward.

    A selective layer keeps the results of matrix products and torch's attention, and recomputes only what is cheap.
    """
    vars(layer).pop("forward", None)
    if recomputation:
        contexts = _selective_contexts if recomputation == "selective" else noop_context_fn
        layer.forward = partial(
            _checkpointed, layer.forward, contexts, MOST_KEPT // layers if recomputation == "long" else 0
        )


def _selective_contexts() -> Any:
    """Returns torch's contexts for selective checkpointing, with a policy that also notices in-place edits."""
    kept: set[int] = set()

    def keeps(context: SelectiveCheckpointContext, operator: Any, *args: Any, **_: Any) -> bool:
        if operator in _SAVED_OPERATORS:
            if not context.is_recompute:
                outputs = context.op_output if isinstance(context.op_output, tuple) else [context.op_output]
                kept.add(outputs[0].untyped_storage().data_ptr())
            return True
        # torch's own check misses an edit through the view that a linear layer returns.
        if torch.Tag.inplace in operator.tags and args[0].numel() and args[0].untyped_storage().data_ptr() in kept:
            raise EditedInPlace(f"it applies {operator} to a matrix product")
        return False

    return create_selective_checkpoint_contexts(keeps)


def _checkpointed(
    forward: Callable[..., Any], contexts: Callable[[], Any], most_kept: int, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled() or (args and args[0].numel() <= most_kept):
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)
