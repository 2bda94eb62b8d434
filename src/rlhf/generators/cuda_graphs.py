"""Replays a decoding step as a CUDA graph. Launching its kernels one by one takes longer than running them."""

import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from rlhf.errors import UserError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")


class CudaGraphRunner(Generic[T]):
    """The step must be repeatable, and read all that changes from tensors that stay in place."""

    def __init__(self) -> None:
        self._is_tried = False
        self._recorded: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self, step: Callable[[], T]) -> T:
        """The result is overwritten by the next call."""
        if not self._is_tried:
            self._is_tried = True
            self._recorded = _record(step)
        if self._recorded is None:
            return step()
        graph, result = self._recorded
        graph.replay()
        return result


def _record(step: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T] | None:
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
