"""Sends weights from GPU to GPU through vLLM's own transfer engines: CUDA IPC on the same GPUs, and else NCCL."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_open_port

from rlhf.errors import UserError
from rlhf.generators.base import EnginePlan
from rlhf.generators.transfer import BUCKET_BYTES, Stream, call_engines
from rlhf.process_log import die
from rlhf.protocols import Handle, WeightSender


class PolicyWeightSource(WeightSource):  # type: ignore[misc]
    """The policy's weights, in the form in which vLLM's senders read them."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._metadata = [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in stream()]

    def metadata(self) -> list[Any]:
        return self._metadata

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each weight once it is ready. They are made on one CUDA stream, and NCCL's sender uses several."""
        torch.cuda.synchronize()
        for name, tensor in self._stream():
            torch.cuda.current_stream().synchronize()
            tensor.record_stream(torch.cuda.current_stream())
            yield name, tensor


class EngineClient:
    """Passes the calls of vLLM's sender on to the engines of one rank."""

    def __init__(self, engines: Sequence[Handle], gpus: int) -> None:
        self._engines = engines
        self._gpus = gpus

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Connects the engines to the sender. In NCCL's group, each engine's workers follow the previous engine's."""
        call_engines(
            self._engines, "on_workers", "shutdown_weight_transfer_engine"
        )  # those that outlived another had a group
        futures = []
        for number, engine in enumerate(self._engines):
            own = {"rank_offset": init_info["rank_offset"] + number * self._gpus} if "rank_offset" in init_info else {}
            futures.append(
                engine.submit("call_generator", "on_workers", "init_weight_transfer_engine", init_info | own)
            )
        for future in futures:
            future.result()

    def start_weight_update(self) -> None:
        call_engines(self._engines, "begin_weights")
        call_engines(self._engines, "on_workers", "start_weight_update")

    def update_weights(self, update_info: Any) -> None:
        try:
            call_engines(self._engines, "on_workers", "update_weights", update_info)
        except UserError as error:
            if threading.current_thread() is not threading.main_thread():  # which would wait in NCCL for ever
                die(str(error))
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        call_engines(self._engines, "on_workers", "finish_weight_update")
        call_engines(self._engines, "end_weights")


def init_info(backend: str, source: PolicyWeightSource, engines: int, plan: EnginePlan) -> Any:
    """Returns the configuration of vLLM's sender.

    vLLM lets only rank 0 send. Here every rank that has engines sends to its own, so each of those calls itself 0.
    """
    largest = max(each.dtype.itemsize * math.prod(each.shape) for each in source.metadata())
    common = {"rank": 0 if engines else 1, "packed": True, "packed_buffer_size_bytes": max(BUCKET_BYTES, largest)}
    if backend == "ipc":
        return IPCTrainerInitInfo(**common)
    return NCCLTrainerInitInfo(plan.address, get_open_port(), 1 + engines * plan.gpus, **common)


def sender(backend: str, stream: Stream, engines: Sequence[Handle], plan: EnginePlan) -> WeightSender:
    """Returns vLLM's sender for `backend`, connected to this rank's engines."""
    source, client = PolicyWeightSource(stream), EngineClient(engines, plan.gpus)
    info = init_info(backend, source, len(engines), plan)
    engine: WeightSender = WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)
    return engine
