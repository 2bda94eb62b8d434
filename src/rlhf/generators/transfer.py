"""Sends weights to engines through host memory, a bucket at a time. It works between any devices."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.errors import WorkerLostError
from rlhf.protocols import Handle, Ranks
from rlhf.types import WeightBucket

# Each call yields the policy's whole weights by name, one at a time.
Stream = Callable[[], Iterator[tuple[str, Tensor]]]

BUCKET_BYTES = 1 << 28
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def expandable_segments_variable(environment: Mapping[str, str]) -> str | None:
    """Returns the variable that turns expandable segments on, if any. torch reads only the first that is set."""
    name = next((name for name in _ALLOCATOR_VARIABLES if name in environment), None)
    values = re.findall(r"expandable_segments\s*:\s*(\w+)", environment[name]) if name else []
    return name if values[-1:] == ["True"] else None


def call_engines(engines: Sequence[Handle], method: str, *args: Any) -> None:
    """Calls a method of every engine, and waits for all of them."""
    for future in [engine.submit("call_generator", method, *args) for engine in engines]:
        future.result()


def call_live_engines(engines: Sequence[Handle], method: str, *args: Any) -> None:
    """Calls a method of each engine, and ignores dead ones, which the next rollout finds and replaces."""
    _wait_for_live([engine.submit("call_generator", method, *args) for engine in engines])


def _wait_for_live(calls: Iterable[Future[Any]]) -> None:
    for call in calls:
        with suppress(WorkerLostError):
            call.result()


@dataclass(frozen=True)
class HostMemorySender:
    """Sends each rank's engines the weights as bytes. All ranks take part, since the weights may be sharded."""

    stream: Stream
    engines: Sequence[Handle]
    ranks: Ranks

    def send_weights(self) -> None:
        self.ranks.each(partial(call_live_engines, self.engines, "begin_weights"))
        under_way: list[Future[Any]] = []
        for bucket in _buckets(self.stream()):
            under_way = self.ranks.each(partial(self._send, bucket, under_way))
        self.ranks.each(partial(_wait_for_live, under_way))
        self.ranks.each(partial(call_live_engines, self.engines, "end_weights"))

    def _send(self, bucket: dict[str, Tensor], under_way: list[Future[Any]]) -> list[Future[Any]]:
        """Starts to send a bucket once the last has arrived. The next is gathered while the engines load this one."""
        packed = [_packed(name, tensor) for name, tensor in bucket.items()] if self.engines else []
        _wait_for_live(under_way)
        return [engine.submit("call_generator", "take_weights", packed) for engine in self.engines]

    def shutdown(self) -> None:
        """Does nothing, since this sender keeps no connection open."""


def _packed(name: str, tensor: Tensor) -> tuple[str, torch.dtype, torch.Size, Any]:
    return name, tensor.dtype, tensor.shape, tensor.cpu().flatten().view(torch.uint8).numpy()


def unpack_bucket(bucket: WeightBucket) -> list[tuple[str, Tensor]]:
    """Turns a received bucket back into named tensors, without copying."""
    with warnings.catch_warnings(action="ignore"):  # that Ray's arrays are read-only
        return [(name, torch.from_numpy(raw).view(dtype).view(shape)) for name, dtype, shape, raw in bucket]


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Groups weights into buckets of about `BUCKET_BYTES`, which bounds the memory that a transfer takes."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        bucket[name], size = tensor, size + tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket
