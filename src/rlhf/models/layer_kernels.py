"""Puts Liger's kernels into the modules of one model. Liger's own patches would change every model of the family.

transformers copies a layer's code from family to family. So a module qualifies if its code is the very code that a
kernel stands for, and a family that has changed anything keeps its own.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama

from rlhf.kernels.backends import REFERENCE

_ROTARY = "apply_rotary_pos_emb"


def set_layer_kernels(network: nn.Module, backend: str) -> None:
    for module in network.modules():
        if (forward := _stand_in(module)) is not None:
            vars(module).pop("forward", None)
            if backend != REFERENCE:
                module.forward = MethodType(forward, module)


def has_layer_kernels(network: nn.Module) -> bool:
    return any(map(_stand_in, network.modules()))


def _stand_in(module: nn.Module) -> Callable[..., Any] | None:
    forward: Any = type(module).forward
    if _same_code(forward, llama.LlamaRMSNorm.forward):
        return _llama_norm
    if _same_code(forward, GemmaRMSNorm.forward) and _same_code(getattr(module, "_norm", None), GemmaRMSNorm._norm):
        return _gemma_norm
    if _same_code(forward, llama.LlamaMLP.forward) and type(module.act_fn) in (nn.SiLU, SiLUActivation):
        return _swiglu
    bare = inspect.unwrap(forward)
    if (
        inspect.isfunction(bare)
        and _ROTARY in bare.__code__.co_names
        and _rotates_halves(bare.__globals__.get(_ROTARY))
    ):
        return _with_our_rotary(forward)
    return None


def _same_code(one: Any, other: Any) -> bool:
    def essence(function: Any) -> object:
        code = getattr(function, "__code__", None)
        return code and (code.co_code, code.co_names, [each for each in code.co_consts if each is not function.__doc__])

    return essence(one) == essence(other)


@functools.cache
def _rotates_halves(rotary: Any) -> bool:
    """A rotation is linear, so one input tells."""
    query, key, cos, sin = torch.arange(64.0, device="cpu").sin().view(4, 1, 1, 2, 8)
    inputs = (query, key, cos[0], sin[0])
    try:
        return all(map(torch.equal, rotary(*inputs), llama.apply_rotary_pos_emb(*inputs)))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False


def _with_our_rotary(function: Any) -> FunctionType:
    """A copy, decorators included, in which the name of the family's rotation means ours."""
    inner = getattr(function, "__wrapped__", None)
    names = function.__globals__ if inner else function.__globals__ | {_ROTARY: _rotary}
    cells = tuple(
        CellType(_with_our_rotary(inner)) if inner and cell.cell_contents is inner else cell
        for cell in function.__closure__ or ()
    )
    twin = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _llama_norm(self: Any, hidden_states: Tensor) -> Tensor:
    from rlhf.kernels import liger

    return liger.rms_norm(hidden_states, self.weight, self.variance_epsilon, offset=0.0)


def _gemma_norm(self: Any, x: Tensor) -> Tensor:
    from rlhf.kernels import liger

    return liger.rms_norm(x, self.weight, self.eps, offset=1.0)


def _swiglu(self: Any, x: Tensor) -> Any:
    from rlhf.kernels import liger

    return self.down_proj(liger.swiglu(self.gate_proj(x), self.up_proj(x)))


def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    from rlhf.kernels import liger

    return liger.rotary(query, key, cos, sin)
