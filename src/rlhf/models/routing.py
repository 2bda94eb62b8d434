"""Watches the routers of a mixture of experts, and can make them choose the experts that the sampler chose.

A router is found by its place: it has a `top_k`, and stands beside a module called `experts`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlhf.errors import UserError


class RouterOutputs(NamedTuple):
    """What the routers gave at the places whose outputs a pass returned. Layers are those with a router."""

    chosen: Tensor  # [places, layers, top k]
    probability_sums: Tensor  # [layers, experts]

    @property
    def counts(self) -> Tensor:
        """How often each expert was chosen, as [layers, experts]."""
        by_layer = self.chosen.transpose(0, 1).flatten(1)
        return by_layer.new_zeros(self.probability_sums.shape).scatter_add_(1, by_layer, torch.ones_like(by_layer))


class Routing:
    """The routers of one network. `layers` has the number of each one's decoder layer.

    While `routes` is set, [tokens, layers, top k], they take those experts wherever it isn't negative.
    """

    def __init__(self, network: nn.Module) -> None:
        self.layers: list[int] = []
        self.top_k = 0
        self.routes: Tensor | None = None  # it outlasts the forward pass, since layers may be recomputed
        self._record: list[RouterOutputs] | None = None
        self._outputs: dict[int, tuple[Tensor, Tensor]] = {}
        for name, block in network.named_modules():
            routers, experts = _routers_in(block)
            for router in routers:
                self.top_k = int(router.top_k)
                router.forward = partial(self._route, router, len(self.layers), experts)
            if routers:
                self.layers += map(int, re.findall(r"\.(\d+)\b", name)[-1:])

    def _route(self, router: Any, index: int, experts: int, /, *args: Any, **kwargs: Any) -> Any:
        replay = None if self.routes is None else _Replay(self.routes[:, index], experts)
        with replay or nullcontext():
            outputs = type(router).forward(router, *args, **kwargs)
        if replay and not replay.was_used:
            raise UserError(f"generator.replay_routing: {type(router).__name__} chooses in no way that we can replay.")
        if self._record is not None and isinstance(outputs, tuple):
            tensors = [each.flatten(0, -2) for each in outputs if isinstance(each, Tensor) and each.ndim > 1]
            scores = [each for each in tensors if each.is_floating_point() and each.shape[1] == experts]
            chosen = [each for each in tensors if not each.is_floating_point()]
            self._outputs |= {index: (scores[0], chosen[0])} if scores and chosen else {}
        return outputs

    @contextmanager
    def recording(self) -> Iterator[list[RouterOutputs]]:
        """Yields a list that gets an entry for each pass, unless the routers don't return their scores and choices."""
        self._record = []
        try:
            yield self._record
        finally:
            self._record, self._outputs = None, {}

    def end_pass(self, places: Tensor) -> None:
        """Keeps the part of the routers' outputs that belongs to these places of the row."""
        outputs, self._outputs = self._outputs, {}
        if self._record is not None and self.layers and len(outputs) == len(self.layers):
            scores, chosen = (
                torch.stack([each[places] for each in part], 1) for part in zip(*outputs.values(), strict=True)
            )
            self._record.append(RouterOutputs(chosen, _probabilities(scores.float()).sum(0)))


def _routers_in(block: nn.Module) -> tuple[list[Any], int]:
    """Returns the routers of a module that has `experts`, and the number of those. Any other module has none."""
    experts = getattr(block, "experts", None)
    inner: list[Any] = list(experts.modules()) if isinstance(experts, nn.Module) else []
    if not (count := next((each.num_experts for each in inner if hasattr(each, "num_experts")), 0)):
        return [], 0
    return [each for each in block.modules() if hasattr(each, "top_k") and each not in (block, *inner)], count


def _probabilities(scores: Tensor) -> Tensor:
    """Most routers return logits, but some have taken their softmax already."""
    is_normalised = (scores >= 0).all() & ((scores.sum(-1) - 1).abs() < 0.02).all()
    return torch.where(is_normalised, scores, F.softmax(scores, dim=-1))


class _Replay(TorchFunctionMode):
    """Changes the result of a router's `topk` over all experts. Its own code then weighs them as it always does."""

    def __init__(self, routes: Tensor, experts: int) -> None:
        super().__init__()
        self.was_used = False
        self._routes = routes.long()
        self._experts = experts

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk) or args[0].shape[-1] != self._experts:
            return result
        if result.indices.numel() != self._routes.numel():
            return result
        routes, self.was_used = self._routes.view_as(result.indices), True
        indices = torch.where(routes < 0, result.indices, routes)
        return type(result)((args[0].gather(-1, indices), indices))
