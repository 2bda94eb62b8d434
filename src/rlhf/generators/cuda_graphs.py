"""Replays a decoding step as a CUDA graph. Launching its kernels one by one takes longer than running them."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from rlhf.errors import UserError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")


class CudaGraphRunner(Generic[T]):
    """Captures a step as a CUDA graph at its first call, and replays it from then on.

    The step must read everything that changes from tensors that stay in place.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets the graph, because the step will use other tensors."""
        self._has_tried = False
        self._captured: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self, step: Callable[[], T], overwritten: Sequence[torch.Tensor] = ()) -> T:
        """Runs the step, and returns its result, which the next call overwrites.

        Capturing takes a trial run. The step must be safe to repeat once the `overwritten` tensors are put back.
        """
        if not self._has_tried:
            self._has_tried = True
            copies = [each.clone() for each in overwritten]
            self._captured = _capture(step)
            for each, copy in zip(overwritten, copies, strict=True):
                each.copy_(copy)
        if self._captured is None:
            return step()
        graph, result = self._captured
        graph.replay()
        return result


def _capture(step: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T] | None:
    """Returns the step's graph and its output tensors, or warns and returns None if it can't be captured."""
    try:
        # A trial compiles the kernels, and finds what would break off a recording: that is hard to recover from.
        with forbid_gpu_sync():
            step()
    except RuntimeError as reason:
        _warn_once(first_line(reason))
        return None
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own
            return graph, step()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as reason:
        raise UserError(
            f"Decoding can't be recorded as a CUDA graph: {first_line(reason)}\nSet model.kernels.decoding=torch."
        ) from reason


@contextmanager
def forbid_gpu_sync() -> Iterator[None]:
    """Makes an error of any operation that waits for the GPU."""
    earlier = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning("Decoding without CUDA graphs, which is slower. A trial of this model's step ended with: %s", reason)
