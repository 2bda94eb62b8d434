"""Sends weights from GPU to GPU through vLLM's own transfer engines: CUDA IPC on the same GPUs, and else NCCL."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_ip, get_open_port

from rlhf.generators.transfer import BUCKET_BYTES, Stream, tell
from rlhf.protocols import Host


class Source(WeightSource):  # type: ignore[misc]
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._described = [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in stream()]

    def metadata(self) -> list[Any]:
        return self._described

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self._stream()


class Client:
    """What vLLM's trainer side calls, for the engines of one rank."""

    def __init__(self, hosts: Sequence[Host], gpus: int) -> None:
        self._hosts = hosts
        self._gpus = gpus

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """In NCCL's group, each engine's workers follow those of the one before."""
        results = []
        for number, host in enumerate(self._hosts):
            own = {"rank_offset": init_info["rank_offset"] + number * self._gpus} if "rank_offset" in init_info else {}
            results.append(host.submit("engine", "on_workers", "init_weight_transfer_engine", init_info | own))
        for result in results:
            result()

    def start_weight_update(self) -> None:
        tell(self._hosts, "begin_weights")
        tell(self._hosts, "on_workers", "start_weight_update")

    def update_weights(self, update_info: Any) -> None:
        tell(self._hosts, "on_workers", "update_weights", update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        tell(self._hosts, "on_workers", "finish_weight_update")
        tell(self._hosts, "end_weights")


def init_info(backend: str, source: Source, engines: int, gpus: int) -> Any:
    """To vLLM rank 0 is the one that sends. Here every rank with engines does, each to its own."""
    largest = max(each.dtype.itemsize * math.prod(each.shape) for each in source.metadata())
    common = {"rank": 0 if engines else 1, "packed": True, "packed_buffer_size_bytes": max(BUCKET_BYTES, largest)}
    if backend == "ipc":
        return IPCTrainerInitInfo(**common)
    return NCCLTrainerInitInfo(get_ip(), get_open_port(), 1 + engines * gpus, **common)


def sender(backend: str, stream: Stream, hosts: Sequence[Host], gpus: int) -> Callable[[], None]:
    source = Source(stream)
    info = init_info(backend, source, len(hosts), gpus)
    send: Callable[[], None] = WeightTransferTrainerFactory.trainer_init(
        info, client=Client(hosts, gpus), source=source
    ).send_weights
    return send
