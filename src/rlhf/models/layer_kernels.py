"""Puts a backend's kernels into the modules of one model. Liger's own patches would change every model of the family.

transformers copies a layer's code from family to family. So a module qualifies if its code is the very code that a
kernel stands for, and a family that has changed anything keeps its own.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama

from rlhf.kernels import layers_cpu
from rlhf.kernels.backends import REFERENCE

_ROTARY = "apply_rotary_pos_emb"


def set_layer_kernels(network: nn.Module, backend: str) -> None:
    for module in network.modules():
        forward = _stand_in(module, backend)
        if forward or type(module) is nn.Linear:
            vars(module).pop("forward", None)
        if forward and backend != REFERENCE:
            module.forward = partial(forward, module)


def has_layer_kernels(network: nn.Module, backend: str) -> bool:
    return any(_stand_in(module, backend) for module in network.modules())


def _stand_in(module: nn.Module, backend: str) -> Callable[..., Any] | None:
    forward: Any = type(module).forward
    if type(module) is nn.Linear:
        return _linear if backend == "cpu" else None
    if _same_code(forward, llama.LlamaRMSNorm.forward):
        return partial(_llama_norm, backend=backend)
    if _same_code(forward, GemmaRMSNorm.forward) and _same_code(getattr(module, "_norm", None), GemmaRMSNorm._norm):
        return partial(_gemma_norm, backend=backend)
    if _same_code(forward, llama.LlamaMLP.forward) and type(module.act_fn) in (nn.SiLU, SiLUActivation):
        return partial(_swiglu, backend=backend)
    bare = inspect.unwrap(forward)
    if (
        inspect.isfunction(bare)
        and _ROTARY in bare.__code__.co_names
        and _rotates_halves(bare.__globals__.get(_ROTARY))
    ):
        return _with_rotary(forward, partial(_rotary, backend=backend))
    return None


def _same_code(one: Any, other: Any) -> bool:
    def essence(function: Any) -> object:
        code = getattr(function, "__code__", None)
        return code and (code.co_code, code.co_names, [each for each in code.co_consts if each is not function.__doc__])

    return essence(one) == essence(other)


@cache
def _rotates_halves(rotary: Any) -> bool:
    """A rotation is linear, so one input tells."""
    query, key, cos, sin = torch.arange(64.0, device="cpu").sin().view(4, 1, 1, 2, 8)
    inputs = (query, key, cos[0], sin[0])
    try:
        return all(map(torch.equal, rotary(*inputs), llama.apply_rotary_pos_emb(*inputs)))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False


def _with_rotary(function: Any, rotary: Callable[..., Any]) -> FunctionType:
    """A copy, decorators included, in which the name of the family's rotation means ours."""
    inner = getattr(function, "__wrapped__", None)
    names = function.__globals__ if inner else function.__globals__ | {_ROTARY: rotary}
    cells = tuple(
        CellType(_with_rotary(inner, rotary)) if inner and cell.cell_contents is inner else cell
        for cell in function.__closure__ or ()
    )
    twin = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _llama_norm(self: Any, hidden_states: Tensor, *, backend: str) -> Any:
    return _kernels(backend).rms_norm(hidden_states, self.weight, self.variance_epsilon, offset=0.0)


def _gemma_norm(self: Any, x: Tensor, *, backend: str) -> Any:
    return _kernels(backend).rms_norm(x, self.weight, self.eps, offset=1.0)


def _swiglu(self: Any, x: Tensor, *, backend: str) -> Any:
    return self.down_proj(_kernels(backend).swiglu(self.gate_proj(x), self.up_proj(x)))


def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, backend: str) -> Any:
    return _kernels(backend).rotary(query, key, cos, sin)


def _linear(self: Any, input: Tensor) -> Tensor:
    return layers_cpu.linear(input, self.weight, self.bias)


def _kernels(backend: str) -> Any:
    if backend == "cpu":
        return layers_cpu
    from rlhf.kernels import liger

    return liger
