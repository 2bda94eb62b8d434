"""Registers an attention with transformers that calls whatever function is passed to the model as `attend`.

That is how an unchanged model runs on packed rows in training, and on our key-value cache in decoding.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from rlhf.kernels.attention import AttentionOptions
from rlhf.kernels.backends import REFERENCE
from rlhf.kernels.matmul import compute_dtype

IMPLEMENTATION = "rlhf_segments"

# Query, key, value and result are [tokens, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]

# Arguments that models pass down to attention although it has no use for them.
_IRRELEVANT = frozenset(
    {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "output_router_logits"}
    | {"output_attentions", "output_hidden_states"}
)


class UnsupportedAttention(Exception):
    """The model's attention does something that segments can't express."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    attention_backend: str = REFERENCE,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Adapts transformers' attention interface to `attend`, and refuses any argument that would be ignored."""
    if attend is None:
        raise UnsupportedAttention("its layers don't pass arguments on to attention")
    if attention_mask is not None or dropout or is_causal is False:
        raise UnsupportedAttention("its attention has a mask or dropout of its own")
    if unknown := sorted(name for name, given in others.items() if given is not None and name not in _IRRELEVANT):
        raise UnsupportedAttention(f"its attention takes {', '.join(unknown)}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, sliding_window or _configured_window(module), softcap, attention_backend, s_aux)
    # Under autocast, rotary embeddings and norms leave queries and keys in fp32.
    dtype = compute_dtype(value)
    query, key, value = (states.transpose(1, 2).flatten(0, 1).to(dtype) for states in (query, key, value))
    return attend(query, key, value, options)[None], None


def _configured_window(module: Any) -> int | None:
    """Reads a layer's window from the configuration. Some families put it only in the mask, which isn't built here."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


AttentionInterface.register(IMPLEMENTATION, _attention)
