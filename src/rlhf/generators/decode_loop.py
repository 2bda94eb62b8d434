"""The decoding loop of `generator=hf`, which samples a batch of responses token by token until all have ended."""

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

# Reading tokens makes the host wait for the device, so a GPU takes several steps between reads. Rows that end meanwhile
# run on, and what they draw is dropped.
_GPU_STEPS_PER_SYNC = 16
_MIN_ROWS_TO_COMPACT = 32


class DecodeBatch:
    """The state of the responses that are decoded together, one a row. Sampling never waits for the device."""

    def __init__(self, decoder: Decoder, seeds: list[int], sampling: Sampling) -> None:
        self._decoder = decoder
        self._sampling = sampling
        logits = decoder.prefill()
        self._seeds = torch.tensor(seeds, device=logits.device)
        self._tokens, self._first_logprobs = sample(logits, self._seeds, 0, sampling)
        self._drawn = 0
        self._written = self._seeds.new_zeros(())
        self._graph: CudaGraphRunner[tuple[Tensor, Tensor]] = CudaGraphRunner()

    @property
    def steps_per_sync(self) -> int:
        return 1 if self._seeds.is_cpu else _GPU_STEPS_PER_SYNC

    def __len__(self) -> int:
        return len(self._seeds)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Samples the next `count` tokens of every row, and returns them and their log-probs as [rows, count]."""
        tokens, logprobs = zip(*(self._next() for _ in range(count)), strict=True)
        return torch.stack(tokens, 1), torch.stack(logprobs, 1)

    def _next(self) -> tuple[Tensor, Tensor]:
        logprobs = self._first_logprobs
        if self._drawn:
            tokens, logprobs = self._graph(self._step) if self._decoder.is_replayable else self._step()
            self._tokens.copy_(tokens)
            self._written += 1
        self._drawn += 1
        return self._tokens.clone(), logprobs.clone()

    def _step(self) -> tuple[Tensor, Tensor]:
        logits = self._decoder.step(self._tokens, CacheLength(self._drawn - 1, self._written))
        return sample(logits, self._seeds, self._written + 1, self._sampling)

    def should_compact(self, live: int) -> bool:
        """Returns whether it pays to drop the finished rows, when `live` rows are unfinished.

        A CUDA graph has a fixed number of rows, and capturing another costs as much as many steps.
        """
        if self._decoder.is_replayable:
            return 2 * live <= len(self) and len(self) >= _MIN_ROWS_TO_COMPACT
        return live < len(self)

    def keep(self, indices: list[int]) -> None:
        """Keeps only the rows with these indices, in this order."""
        rows = self._seeds.new_tensor(indices)
        self._decoder.keep(rows, self._drawn - 1)
        self._seeds, self._tokens, self._graph = self._seeds[rows], self._tokens[rows], CudaGraphRunner()


def decode(
    batch: DecodeBatch,
    limit: int,
    stop_reason: Callable[[int, list[int]], StopReason | None],
    advance: ProgressCallback,
) -> list[Completion]:
    """Returns each row's completion. A row ends when `stop_reason`, given its tokens, says so, or at `limit` tokens."""
    drafts: list[tuple[list[int], list[float]]] = [([], []) for _ in range(len(batch))]
    finished: dict[int, Completion] = {}
    active = list(range(len(batch)))
    for position in range(0, limit, batch.steps_per_sync):
        count, live = min(batch.steps_per_sync, limit - position), len(drafts) - len(finished)
        for row, tokens, logprobs in zip(active, *(drawn.tolist() for drawn in batch.draw(count)), strict=True):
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
        kept = _close_gaps([row not in finished for row in active])
        advance(len(kept) * count + (live - len(kept)) * (limit - position))
        if not kept:
            break
        if batch.should_compact(len(kept)):
            batch.keep(kept)
            active = [active[index] for index in kept]
    return [finished[row] for row in range(len(drafts))]


def _close_gaps(alive: list[bool]) -> list[int]:
    """Returns the indices of the live rows. The last ones move into the gaps, so the cache has to copy only those."""
    count = sum(alive)
    from_the_end = (index for index in range(count, len(alive)) if alive[index])
    return [index if alive[index] else next(from_the_end) for index in range(count)]
