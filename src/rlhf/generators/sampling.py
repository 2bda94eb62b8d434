"""Draws tokens so that the result depends only on the logits, the response's seed and the position.

Gumbel-max is used because rounding hardly ever changes its winner, whereas inverse-CDF sampling flips whenever the
batch size nudges a boundary. Drawing a block of the vocabulary and then a token in it gives the same distribution from
about 2 * sqrt(vocabulary) random numbers.
"""

import math
from typing import Protocol

import torch
from torch import Tensor


class Sampling(Protocol):
    """The settings that `sample` reads."""

    @property
    def temperature(self) -> float: ...

    @property
    def top_p(self) -> float: ...

    @property
    def top_k(self) -> int | None: ...


def sample(logits: Tensor, seeds: Tensor, positions: int | Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """Returns a token for each row, and its tempered log-prob over the whole vocabulary, before top-k and top-p."""
    probs = (logits if settings.temperature == 1 else logits / settings.temperature).softmax(-1)
    weights, vocabulary = _truncate(probs, settings.top_k, settings.top_p), probs.shape[1]
    side = math.isqrt(vocabulary - 1) + 1
    # The last block may be short. It is summed apart, since padding it would copy every probability.
    whole, rest = weights.tensor_split([vocabulary - vocabulary % side], dim=1)
    sums = torch.cat([whole.unflatten(1, (-1, side)).sum(-1), rest.sum(-1, keepdim=True)], dim=1)[:, :side]
    noise = _exponential_noise(seeds, first=positions * 2 * side, count=2 * side)
    block = (sums / noise[:, : sums.shape[1]]).argmax(-1, keepdim=True)
    in_block = block * side + torch.arange(side, device=probs.device)
    candidates = in_block.clamp(max=vocabulary - 1)
    ratios = weights.gather(1, candidates) * (in_block < vocabulary) / noise[:, side:]
    tokens = candidates.gather(1, ratios.argmax(-1, keepdim=True))
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def _truncate(probs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Sets the probabilities outside top-k and top-p to 0, without normalising the rest."""
    if not top_k and top_p == 1:
        return probs
    ranked, order = probs.topk(min(top_k or probs.shape[1], probs.shape[1]))
    if top_p < 1:
        ranked = ranked.masked_fill(ranked.cumsum(-1) - ranked >= top_p * ranked.sum(-1, keepdim=True), 0)
    return torch.zeros_like(probs).scatter_(1, order, ranked)


def _exponential_noise(seeds: Tensor, first: int | Tensor, count: int) -> Tensor:
    """Returns `count` exponential random numbers for each seed, from position `first` of its stream.

    The stream is SplitMix64, which can be entered at any position and is the same on every device.
    """

    def signed(constant: int) -> int:
        return constant - (1 << 64)

    def shifted(bits: Tensor, by: int) -> Tensor:
        """Shifts right and fills with zeros, where torch's `>>` would copy the sign bit."""
        return (bits >> by) & ((1 << (64 - by)) - 1)

    steps = torch.arange(1, count + 1, device=seeds.device) + (torch.zeros_like(seeds) + first)[:, None]
    bits = seeds[:, None] + steps * signed(0x9E3779B97F4A7C15)
    bits = (bits ^ shifted(bits, 30)) * signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ shifted(bits, 27)) * signed(0x94D049BB133111EB)
    uniform = (shifted(bits ^ shifted(bits, 31), 12).double() + 0.5) / (1 << 52)
    return -uniform.log()
