"""Lets a model's recurrent and convolutional layers run on packed rows, and on our own states in decoding.

There is no code for any one family. All such layers in transformers keep their state in the cache that the model is
given. We give it a `MixingCache`. A layer that receives one passes its input to the cache's `mix` function, which runs
the layer's own code on each part of the row, with a cache that holds the state which that part starts from.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from rlhf.kernels.backends import REFERENCE
from rlhf.kernels.recurrence import Recur, State

# Computes a layer's output for a row of [tokens, width]. It gets the layer's module, and its code as a function.
Mix = Callable[[nn.Module, Recur, Tensor], Tensor]

_STATE_UPDATES = {"update_conv_state", "update_recurrent_state"}
_MAMBA_STEP = "mamba2_selective_state_update"


class MixingCache(Cache):
    """A cache that keeps nothing. It only carries `mix` to the recurrent layers, also when they are recomputed."""

    def __init__(self, mix: Mix) -> None:
        super().__init__(layers=[])
        self.mix = mix

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return False


class _StateCache:
    """Stands in for transformers' cache in one call of one layer.

    The real one copies each new state into the old one's memory, which would cut the gradient and spoil a shared state.
    """

    record_past = False

    def __init__(self, state: State | None) -> None:
        self._has_state = state is not None
        self.conv_states, self.recurrent_states = (
            {key[1]: each for key, each in (state or {}).items() if key[0] == kind} for kind in ("conv", "recurrent")
        )

    @property
    def state(self) -> State:
        kinds = {"conv": self.conv_states, "recurrent": self.recurrent_states}
        return {(kind, index): each for kind, states in kinds.items() for index, each in states.items()}

    @property
    def layers(self) -> "_StateCache":
        return self

    def __getitem__(self, layer_idx: int) -> "_StateCache":
        return self

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self._has_state

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None
    ) -> Tensor:
        """Returns a convolution's inputs, [sequences, channels, tokens], with the last earlier ones before them."""
        if (earlier := self.conv_states.get(state_idx)) is None:
            size = conv_kernel_size or conv_states.shape[-1]
            whole = F.pad(conv_states, (max(0, size - conv_states.shape[-1]), 0))
        else:
            size, whole = earlier.shape[-1], torch.cat([earlier, conv_states], dim=-1)
        self.conv_states[state_idx] = whole[..., -size:].contiguous()
        return whole

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


def recurrent_layers(network: nn.Module) -> list[Any]:
    """Returns the modules whose own code keeps a recurrent or convolutional state in the cache."""
    modules: Iterator[Any] = network.modules()
    return [module for module in modules if _keeps_state(module.__class__)]


@functools.cache
def _keeps_state(kind: Any) -> bool:
    methods = (
        inspect.unwrap(each) for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)
    )
    return any(_STATE_UPDATES.intersection(method.__code__.co_names) for method in methods)


def set_recurrence_kernels(network: nn.Module, backend: str) -> None:
    """Has the recurrent layers heed a `MixingCache`, and use torch or else the kernels that transformers has found."""
    for layer in recurrent_layers(network):
        layer.forward = functools.partial(_forward, layer, backend)


def _forward(layer: Any, backend: str, /, *args: Any, **kwargs: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        file, in_torch = _globals_of(layer.__class__), _torch_functions(layer.__class__) if backend == REFERENCE else {}
        with _replaced(file, in_torch), _replaced(file, _limited_mamba_step(layer)):
            return layer.__class__.forward(layer, *args, **kwargs)

    names = _parameter_names(layer.__class__)
    given = dict(zip(names, args, strict=False)) | kwargs
    if (cache := next((name for name, each in given.items() if isinstance(each, MixingCache)), None)) is None:
        return call(*args, **kwargs)

    def recur(inputs: Tensor, state: State | None) -> tuple[Tensor, State]:
        own = _StateCache(state)
        with _replaced(vars(layer), _short_chunks(layer, inputs.shape[1]) if backend == REFERENCE else {}):
            return call(**given | {names[0]: inputs, cache: own}), own.state

    return given[cache].mix(layer, recur, given[names[0]].squeeze(0))[None]


@functools.cache
def _parameter_names(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def has_recurrence_kernels(network: nn.Module) -> bool:
    """Tells whether transformers has found a package with a kernel for any of the model's recurrent layers."""
    choices = (each for layer in recurrent_layers(network) for each in _function_choices(layer.__class__).values())
    return any(each["is_new_implementation"] for each in choices)


@functools.cache
def _function_choices(kind: Any) -> dict[str, Any]:
    """Returns, by name, what transformers chose from for each function of a layer's file that may have a kernel."""
    found = {}
    for name, function in _globals_of(kind).items():
        if isinstance(function, nn.Module):  # as which the package `kernels` wraps a function
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        if inspect.isfunction(function) and "torch_function" in function.__code__.co_freevars:
            found[name] = inspect.getclosurevars(function).nonlocals
    return found


def _globals_of(kind: Any) -> dict[str, Any]:
    """Returns the names of the file that a layer's code is in, where it looks up the functions that it calls."""
    names: dict[str, Any] = inspect.unwrap(kind.forward).__globals__
    return names


@contextmanager
def _replaced(names: dict[str, Any], changes: dict[str, Any]) -> Iterator[None]:
    """Gives some names other values within the block."""
    before = {name: names[name] for name in changes}
    names.update(changes)
    try:
        yield
    finally:
        names.update(before)


def _torch_functions(kind: Any) -> dict[str, Any]:
    """Returns a layer's functions in torch, by name. transformers would call an installed GPU kernel even on a CPU."""
    return {name: each["torch_function"] for name, each in _function_choices(kind).items()}


def _limited_mamba_step(layer: Any) -> dict[str, Any]:
    """Returns, by name, a decoding step that heeds `time_step_limit`. transformers applies that only to sequences."""
    limits = tuple(getattr(layer, "time_step_limit", None) or (0, math.inf))
    if limits == (0, math.inf) or (step := _globals_of(layer.__class__).get(_MAMBA_STEP)) is None:
        return {}
    # The step takes the softplus of dt + dt_bias, so the limits go through its inverse.
    least, most = (each + math.log(-math.expm1(-each)) if each > 0 else -math.inf for each in limits)

    def limited(state: Tensor, inputs: Tensor, dt: Tensor, *args: Any, dt_bias: Tensor, **kwargs: Any) -> Any:
        bias = dt_bias[..., :1].float()  # a head has one of each, which the kernel tells by a stride of 0
        within = dt[..., :1].float().clamp(least - bias, most - bias).expand_as(dt)
        return step(state, inputs, within, *args, dt_bias=dt_bias, **kwargs)

    return {_MAMBA_STEP: limited}


def _short_chunks(layer: Any, tokens: int) -> dict[str, Any]:
    """Returns a `chunk_size` for a shorter run, which torch would pad to a whole chunk at the square of its memory."""
    return {"chunk_size": tokens} if getattr(layer, "chunk_size", 0) > tokens else {}
