"""Estimates how far fp32's rounding can move a model's results, so that start-up checks can allow for it.

Large attention logits, such as large key biases give, magnify rounding. A pass in fp64 would show by how much, but
needs a second copy of the weights. Instead the pass is repeated with noise of the size of a rounding error on each
layer's output, which is known as Monte Carlo arithmetic (Parker, 1997).
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

TOLERANCE = 1e-4  # what is allowed in fp32 even where rounding has no effect
MARGIN = 3  # a fast path may be off by so many times what rounding does to the plain pass
SEEDS = range(3)  # a few near ties in attention make most of the effect, so one draw can miss it

_NOISE = torch.finfo(torch.float32).eps
_MOST_ALLOWED = 1e-2  # or else a model that is chaotic enough would let any fault pass


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference as a share of the expected tensor's norm."""
    return float((found - expected).norm() / expected.norm().clamp(min=torch.finfo(torch.float32).tiny))


def allowance(effects: Iterable[float]) -> float:
    """Returns how far a fast path may be from the plain one in fp32, given how far each draw of noise moved that."""
    return min(TOLERANCE + MARGIN * max(effects), _MOST_ALLOWED)


def with_noise(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Returns the tensor with random relative errors of the size of fp32's rounding."""
    return tensor + tensor * (_NOISE * torch.randn(tensor.shape, generator=generator)).to(tensor)


@contextmanager
def noisy_layers(network: nn.Module, seed: int) -> Iterator[None]:
    """Adds the noise to the output of every module that has weights. torch's global random state is left alone."""
    generator = torch.Generator().manual_seed(seed)

    def add_noise(_: nn.Module, __: Any, output: Any) -> Any:
        return with_noise(output, generator) if isinstance(output, Tensor) and output.is_floating_point() else output

    with ExitStack() as hooks:
        for module in network.modules():
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(add_noise))
        yield
