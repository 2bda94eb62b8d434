"""Sends weights to engines through host memory, a bucket at a time. It works between any devices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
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


def send_through_the_host(stream: Stream, hosts: Sequence[Host], ranks: Ranks) -> None:
    def send(bucket: dict[str, Tensor]) -> None:
        if hosts:
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in bucket.items()}
            tell_the_living(hosts, "take_weights", safetensors.torch.save(copies))

    ranks.each(partial(tell_the_living, hosts, "begin_weights"))
    for bucket in _buckets(stream()):
        ranks.each(partial(send, bucket))
    ranks.each(partial(tell_the_living, hosts, "end_weights"))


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
