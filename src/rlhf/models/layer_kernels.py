"""Replaces a model's RMSNorm, SwiGLU and RoPE with a backend's faster kernels, wherever they compute the same.

transformers copies these layers from family to family, and many families change them a little: Gemma's norm multiplies
by 1 + weight, and some MLPs have another activation, a clamp or a multiplier. So no name is trusted. Each module that
looks like one of them is run beside the kernel on test inputs, and keeps its own code unless the results agree.

The test never uses the module's weights, which may be on the meta device, or all ones and zeros that hide a difference.
It runs `layers_cpu`, whatever the backend; `kernel_choice` then tests the backend itself on the real device.

Liger's own patching isn't used, because it needs a list of families and changes every model of a family in the process.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.kernels import layers_c, layers_cpu
from rlhf.kernels.backends import REFERENCE

_ROTARY = "apply_rotary_pos_emb"
_ON_CPU = {"c": layers_c, "cpu": layers_cpu}
_TOLERANCE = 1e-5  # relative: the same formula in fp32 differs only by a few roundings
_TEST_WIDTH = 16
# The shapes of the stand-ins for an MLP's projections, as (outputs, inputs).
_TEST_PROJECTIONS = {"gate_proj": (24, _TEST_WIDTH), "up_proj": (24, _TEST_WIDTH), "down_proj": (_TEST_WIDTH, 24)}

# A replacement for a module's `forward`, called with the backend's name, the module, and the module's inputs.
_Forward = Callable[..., Any]


class _KernelForward(partial[Any]):
    """A `forward` that was set here, as opposed to one that another library has set on the module."""


def set_layer_kernels(network: nn.Module, backend: str) -> None:
    """Makes one model use a backend's kernels, or with the reference backend its own code again."""
    for module in network.modules():
        if isinstance(vars(module).get("forward"), _KernelForward):
            del module.forward
        if backend != REFERENCE and (forward := _replacement(module, backend)):
            module.forward = _KernelForward(forward, backend, module)


def has_layer_kernels(network: nn.Module, backend: str) -> bool:
    """Tells whether the backend has a kernel for any of the model's modules."""
    return any(_replacement(module, backend) for module in network.modules())


def look_alikes(network: nn.Module) -> list[str]:
    """Returns the class names of the norms, gated MLPs and attentions with RoPE that no kernel can stand in for."""
    similar = (each for each in network.modules() if _is_norm(each) or _is_gated_mlp(each) or _own_rotary(each))
    return sorted({type(module).__name__ for module in similar if not _replacement(module, "cpu")})


def _replacement(module: nn.Module, backend: str) -> _Forward | None:
    """Returns a `forward` that computes the same as the module's own with the backend's kernels, or None."""
    if "forward" in vars(module) and not isinstance(module.forward, _KernelForward):
        return None  # another library has changed what this module computes
    if type(module) is nn.Linear:
        return _linear if backend in _ON_CPU else None
    # The test needs gradients and fp32, whatever modes the caller is in.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        if _is_norm(module):
            return _norm_replacement(module)
        if _is_gated_mlp(module):
            return _mlp_replacement(module)
        if own_rotary := _own_rotary(module):
            return _attention_replacement(module, own_rotary, backend)
    return None


def _kernels(backend: str) -> Any:
    if backend in _ON_CPU:
        return _ON_CPU[backend]
    from rlhf.kernels import liger

    return liger


def _linear(_: str, module: nn.Linear, input: Tensor) -> Tensor:
    return layers_cpu.linear(input, module.weight, module.bias)


def _only_input(*args: Tensor, **kwargs: Tensor) -> Tensor:
    """Returns a norm's or MLP's one argument, which families pass by position or under various names."""
    (states,) = (*args, *kwargs.values())
    return states


# RMSNorm


def _is_norm(module: nn.Module) -> bool:
    return "RMSNorm" in type(module).__name__ or (_epsilon(module) is not None and _has_only_a_scale(module))


def _epsilon(module: nn.Module) -> float | None:
    return vars(module).get("variance_epsilon", vars(module).get("eps"))


def _has_only_a_scale(module: nn.Module) -> bool:
    return [(name, weight.ndim) for name, weight in module.named_parameters()] == [("weight", 1)]


def _rms_norm(offset: float, backend: str, module: Any, /, *args: Tensor, **kwargs: Tensor) -> Any:
    return _kernels(backend).rms_norm(_only_input(*args, **kwargs), module.weight, _epsilon(module), offset=offset)


def _norm_replacement(module: Any) -> _Forward | None:
    """Tries Llama's norm, which multiplies by its weight, and Gemma's, which multiplies by 1 + weight."""
    # A single weight would be broadcast over inputs of a width that isn't known here.
    if not _has_only_a_scale(module) or list(module.buffers()) or (width := len(module.weight)) == 1:
        return None
    weight = _random(width) * _powers_of_ten(-2, 5, width)
    tested = copy.copy(module)
    tested._parameters = module._parameters | {"weight": weight.requires_grad_()}
    for forward in (partial(_rms_norm, 0.0), partial(_rms_norm, 1.0)):
        # A norm may be given [rows, tokens, width] or, for queries and keys, [rows, heads, tokens, width].
        if all(_module_agrees(tested, forward, _test_inputs(*rows, width=width)) for rows in ((1,), (2, 1))):
            return forward
    return None


# SwiGLU


def _is_gated_mlp(module: nn.Module) -> bool:
    return module._modules.keys() >= _TEST_PROJECTIONS.keys()


def _swiglu(backend: str, module: Any, /, *args: Tensor, **kwargs: Tensor) -> Any:
    states = _only_input(*args, **kwargs)
    return module.down_proj(_kernels(backend).swiglu(module.gate_proj(states), module.up_proj(states)))


def _mlp_replacement(module: Any) -> _Forward | None:
    """Tests the MLP with small random projections in place of its own, which the kernel's `forward` calls unchanged."""
    tested = copy.copy(module)
    tested._modules = module._modules | dict.fromkeys(_TEST_PROJECTIONS)
    # Further weights, such as a learnt activation's, may make no difference now and a large one after training.
    if list(tested.parameters()) or list(tested.buffers()):
        return None
    for seed, (name, shape) in enumerate(_TEST_PROJECTIONS.items(), start=1):
        tested._modules[name] = partial(F.linear, weight=_random(*shape, seed=seed), bias=_random(shape[0], seed=seed))
    return _swiglu if _module_agrees(tested, _swiglu, _test_inputs(2, width=_TEST_WIDTH)) else None


# RoPE, which is no module but a function that the attention's `forward` calls


def _own_rotary(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the family's function for RoPE, if the module's `forward` uses it."""
    forward = inspect.unwrap(type(module).forward)
    is_used = inspect.isfunction(forward) and _ROTARY in forward.__code__.co_names
    return forward.__globals__.get(_ROTARY) if is_used else None


def _attention_replacement(module: nn.Module, own_rotary: Callable[..., Any], backend: str) -> _Forward | None:
    if not _rotary_agrees(own_rotary):
        return None
    patched = _with_rotary(type(module).forward, partial(_rotary, backend, own_rotary))
    return lambda _, *args, **kwargs: patched(*args, **kwargs)


def _with_rotary(function: Any, rotary: Callable[..., Any]) -> FunctionType:
    """Copies a function, through any decorators, with `rotary` among its globals. No other model is affected."""
    inner = getattr(function, "__wrapped__", None)
    names = function.__globals__ if inner else function.__globals__ | {_ROTARY: rotary}
    cells = tuple(
        CellType(_with_rotary(inner, rotary)) if inner and cell.cell_contents is inner else cell
        for cell in function.__closure__ or ()
    )
    patched = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    patched.__kwdefaults__ = function.__kwdefaults__
    return patched


def _rotary(backend: str, own_rotary: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel for the call that was tested, (query, key, cos, sin), and the family's own code for any other."""
    return _kernels(backend).rotary(*args) if len(args) == 4 and not kwargs else own_rotary(*args, **kwargs)


@cache
def _rotary_agrees(own_rotary: Callable[..., Any]) -> bool:
    """Compares a rotation of whole heads and, if the family's function takes one, of a part of each head."""
    query = _test_inputs(2, 3, width=_TEST_WIDTH)
    key = query.detach().flip(1, 3).requires_grad_()
    for width in (_TEST_WIDTH, _TEST_WIDTH // 2):
        cos, sin = _random(2, 2, query.shape[2], width)
        try:
            expected = torch.stack(own_rotary(query, key, cos, sin))
        except Exception:
            return width < _TEST_WIDTH  # the model can't be making a call that its own function refuses
        found = torch.stack(layers_cpu.rotary(query, key, cos, sin))
        if not (_rows_agree(found, expected) and _gradients_agree(found, expected, [query, key])):
            return False
    return True


# The comparison


def _random(*shape: int, seed: int = 0) -> Tensor:
    """Draws the same numbers every time, and leaves torch's global random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def _powers_of_ten(first: int, last: int, count: int) -> Tensor:
    return torch.logspace(first, last, count, dtype=torch.float32, device="cpu")


def _test_inputs(*rows: int, width: int) -> Tensor:
    """Returns [*rows, tokens, width]. Tiny tokens show how a norm's epsilon is applied, and huge ones reach a clamp."""
    sizes = _powers_of_ten(-7, 7, 8)
    return (_random(*rows, len(sizes), width, seed=10) * sizes[:, None]).requires_grad_()


def _module_agrees(module: nn.Module, replacement: _Forward, states: Tensor) -> bool:
    """Tells whether a replacement gives the same outputs as the module's own `forward`, and the same gradients."""
    own = partial(type(module).forward, module)
    # An optional argument, such as the gate of Mamba's norm, would change the result in ways that aren't tested.
    arguments = list(inspect.signature(own).parameters.values())
    if len(arguments) != 1 or arguments[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return False
    try:
        found, expected = replacement("cpu", module, states), own(states)
        return (
            found.shape == expected.shape
            and torch.allclose(found, expected, rtol=_TOLERANCE, atol=0)
            and _gradients_agree(found, expected, [states, *filter(torch.is_tensor, module._parameters.values())])
        )
    except Exception:  # a module that can't be called as the kernel is called isn't the same either
        return False


def _gradients_agree(found: Tensor, expected: Tensor, inputs: list[Any]) -> bool:
    upstream = _random(*expected.shape, seed=11)
    gradients = (torch.autograd.grad(output, inputs, upstream, materialize_grads=True) for output in (found, expected))
    return all(map(_rows_agree, *gradients))


def _rows_agree(found: Tensor, expected: Tensor) -> bool:
    """Compares sums, in which single elements may cancel, relative to the largest element of each row."""
    allowed = _TOLERANCE * expected.abs().amax(-1, keepdim=True)
    return found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all())
