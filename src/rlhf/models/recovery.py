"""Computes a model's passes again in smaller micro-batches when one of them runs out of memory.

That is safe because no result depends on how the work is split. Ranks that exchange nothing within a pass retry at
once. Otherwise the others are stuck in a collective, so the smaller size is noted in the run's folder, all ranks end,
and the launcher starts them again. Recomputing activations, the last resort, also takes a new start.
"""

import logging
from collections.abc import Callable, Iterator, Sequence

from rlhf.errors import UserError, first_line
from rlhf.models.micro_batches import MicroBatch, MicroBatchPlanner
from rlhf.models.packing import row_length
from rlhf.out_of_memory import Fallback, free_memory, is_out_of_memory
from rlhf.protocols import ParallelModel, ProgressCallback
from rlhf.types import PackedBatch, T, branches_of

log = logging.getLogger(__name__)

_ADVICE = (
    "It can't be split. Set strategy.context_parallel, shard the model over more cluster.processes, or lower "
    "data.max_tokens or generator.max_new_tokens. dry_run=true shows what takes the memory."
)


class _Retry(Exception):
    """Another rank has run out of memory, and asks for micro-batches of at most so many tokens."""


class Passes:
    """Runs one model's passes, and recovers from a lack of memory in them. All ranks call its methods together.

    `models` are all that run in a pass. `would_recompute` says that recomputing activations could still save memory.
    """

    def __init__(
        self, planner: MicroBatchPlanner, models: Sequence[ParallelModel], would_recompute: bool = False
    ) -> None:
        self._planner = planner
        self._can_retry = not any(model.communicates for model in models)
        self._would_recompute = would_recompute
        self._running: MicroBatch | None = None

    def retrying(self, attempt: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """Returns the result of `attempt`, which plans its micro-batches and takes them from `batches`."""
        first_limit = self._planner.max_tokens
        while True:
            try:
                result = attempt()
                break
            except _Retry as retry:
                tokens: int = retry.args[0]
            except Exception as error:
                if self._running is None or not is_out_of_memory(error):
                    raise
                tokens = self._least_asked_for(self._fall_back(self._running, error))
            self._running = None
            undo()
            free_memory()
            self._planner.limit(tokens)
        if (tokens := self._planner.max_tokens) < first_limit:
            log.warning(
                "A pass ran out of memory, so passes now have at most %d tokens. The result is the same.", tokens
            )
        return result

    def batches(
        self, micro_batches: Sequence[MicroBatch], advance: ProgressCallback
    ) -> Iterator[tuple[MicroBatch, PackedBatch]]:
        """Packs each micro-batch when its turn comes. The progress that it reports adds up to 1."""
        for micro_batch in micro_batches:
            self._planner.ranks.barrier()
            self._running = micro_batch
            yield micro_batch, micro_batch.packed(self._planner.ranks.device)
            self._running = None
            if self._can_retry and (tokens := self._least_asked_for(None)):
                raise _Retry(tokens)
            advance(1 / len(micro_batches))

    def _least_asked_for(self, own: int | None) -> int:
        """Compares how the pass went on all ranks. Returns the smallest limit that any asks for, or 0 if none does."""
        return min(filter(None, self._planner.ranks.gather(lambda: own)), default=0)

    def _fall_back(self, failed: MicroBatch, error: Exception) -> int:
        """Returns the limit to retry with. If there is no retry, it notes what a restart is to change, and raises."""
        fallbacks, length = self._planner.fallbacks, row_length(failed.groups)
        parts = branches_of(failed.groups) if failed.may_split else failed.groups
        tokens = min(length, self._planner.max_tokens) // 2 if len(parts) > 1 else 0
        cause = f"A pass of {length:,} tokens ran out of memory: {first_line(error)}"
        if tokens and self._can_retry:
            if fallbacks:
                fallbacks.add(Fallback(tokens, needs_restart=False))
            return tokens
        if fallbacks is None:
            raise error
        if not tokens and (not self._would_recompute or Fallback(None, True) in fallbacks.read()):
            raise UserError(f"{cause}\n{_ADVICE}") from error
        fallbacks.add(Fallback(tokens or None, needs_restart=True))
        change = f"passes of at most {tokens:,} tokens" if tokens else "gradient checkpointing"
        raise UserError(f"{cause}\nWhen the run starts again in this output_dir, it goes on with {change}.") from error
