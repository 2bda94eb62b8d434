"""Decodes rows together until each has ended."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rlhf.errors import UserError
from rlhf.generators.cuda_graphs import CudaGraphRunner
from rlhf.generators.decoders import Decoder
from rlhf.generators.sampling import Sampling, sample
from rlhf.kernels.kv_cache import CacheLength
from rlhf.protocols import ProgressCallback
from rlhf.types import Completion, StopReason

# Reading tokens makes the host wait for the device, so a GPU draws several between looks. Rows that end meanwhile run
# on, and what they draw is dropped.
_GPU_STRIDE = 16
_FEWEST_ROWS_WORTH_HALVING = 32


class DecodeBatch:
    """The rows' state on the device. Drawing never waits for it."""

    def __init__(self, decoder: Decoder, seeds: list[int], sampling: Sampling) -> None:
        self._decoder = decoder
        self._sampling = sampling
        logits = decoder.prefill()
        self._seeds = torch.tensor(seeds, device=logits.device)
        self._tokens, self._first_logprobs = sample(logits, self._seeds, 0, sampling)
        self._drawn = 0
        self._written = self._seeds.new_zeros(())
        self._replay: CudaGraphRunner[tuple[Tensor, Tensor]] = CudaGraphRunner()

    @property
    def stride(self) -> int:
        return 1 if self._seeds.is_cpu else _GPU_STRIDE

    def __len__(self) -> int:
        return len(self._seeds)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """The next tokens and their log-probs, as [rows, count]."""
        tokens, logprobs = zip(*(self._next() for _ in range(count)), strict=True)
        return torch.stack(tokens, 1), torch.stack(logprobs, 1)

    def _next(self) -> tuple[Tensor, Tensor]:
        logprobs = self._first_logprobs
        if self._drawn:
            tokens, logprobs = self._replay(self._step) if self._decoder.is_replayable else self._step()
            self._tokens.copy_(tokens)
            self._written += 1
        self._drawn += 1
        return self._tokens.clone(), logprobs.clone()

    def _step(self) -> tuple[Tensor, Tensor]:
        logits = self._decoder.step(self._tokens, CacheLength(self._drawn - 1, self._written))
        return sample(logits, self._seeds, self._written + 1, self._sampling)

    def should_compact(self, live: int) -> bool:
        """A graph has a fixed number of rows, and recording another costs as much as many steps."""
        if self._decoder.is_replayable:
            return 2 * live <= len(self) and len(self) >= _FEWEST_ROWS_WORTH_HALVING
        return live < len(self)

    def keep(self, places: list[int]) -> None:
        rows = self._seeds.new_tensor(places)
        self._decoder.keep(rows, self._drawn - 1)
        self._seeds, self._tokens, self._replay = self._seeds[rows], self._tokens[rows], CudaGraphRunner()


def decode(
    wave: DecodeBatch, limit: int, stop_reason: Callable[[int, list[int]], StopReason | None], advance: ProgressCallback
) -> list[Completion]:
    """`stop_reason` is asked after every token of a row, and `limit` ends those that it doesn't."""
    drafts: list[tuple[list[int], list[float]]] = [([], []) for _ in range(len(wave))]
    finished: dict[int, Completion] = {}
    active = list(range(len(wave)))
    for position in range(0, limit, wave.stride):
        count, live = min(wave.stride, limit - position), len(drafts) - len(finished)
        for row, tokens, logprobs in zip(active, *(drawn.tolist() for drawn in wave.draw(count)), strict=True):
            token_ids, sampled = drafts[row]
            for token, logprob in zip(tokens, logprobs, strict=True):
                if row in finished:
                    break
                if not math.isfinite(logprob):
                    raise UserError(
                        "The model's logits are not finite. Check its weights, or start anew at a lower optimizer.lr."
                    )
                token_ids.append(token)
                sampled.append(logprob)
                if (reason := stop_reason(row, token_ids)) or len(token_ids) == limit:
                    finished[row] = Completion(token_ids, sampled, reason or "length")
        staying = _close_gaps([row not in finished for row in active])
        advance(len(staying) * count + (live - len(staying)) * (limit - position))
        if not staying:
            break
        if wave.should_compact(len(staying)):
            wave.keep(staying)
            active = [active[place] for place in staying]
    return [finished[row] for row in range(len(drafts))]


def _close_gaps(alive: list[bool]) -> list[int]:
    """The places of the live rows. The last ones move into the gaps, so the cache copies only those."""
    count = sum(alive)
    spares = (place for place in range(count, len(alive)) if alive[place])
    return [place if alive[place] else next(spares) for place in range(count)]
