"""Sends weights to engines through host memory, a bucket at a time. It works between any devices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import safetensors.torch
from torch import Tensor

from rlhf.errors import Lost
from rlhf.protocols import Host, Ranks

Stream = Callable[[], Iterator[tuple[str, Tensor]]]

BUCKET_BYTES = 1 << 28


def tell(hosts: Sequence[Host], method: str, *args: Any) -> None:
    """Calls a method of each host's engine."""
    for result in [host.submit("engine", method, *args) for host in hosts]:
        result()


def tell_the_living(hosts: Sequence[Host], method: str, *args: Any) -> None:
    """A dead one is found out at its next rollout, and replaced."""
    for result in [host.submit("engine", method, *args) for host in hosts]:
        with suppress(Lost):
            result()


@dataclass(frozen=True)
class HostSender:
    stream: Stream
    hosts: Sequence[Host]
    ranks: Ranks

    def send_weights(self) -> None:
        self.ranks.each(partial(tell_the_living, self.hosts, "begin_weights"))
        for bucket in _buckets(self.stream()):
            self.ranks.each(partial(self._send, bucket))
        self.ranks.each(partial(tell_the_living, self.hosts, "end_weights"))

    def _send(self, bucket: dict[str, Tensor]) -> None:
        if self.hosts:
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in bucket.items()}
            tell_the_living(self.hosts, "take_weights", safetensors.torch.save(copies))

    def shutdown(self) -> None:
        """Nothing stays open."""


def _buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        bucket[name], size = tensor, size + tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket
