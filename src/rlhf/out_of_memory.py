"""Recognises running out of memory, and keeps a record of the smaller passes that a run has fallen back to."""

import gc
import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from rlhf import durable

log = logging.getLogger(__name__)  # shown on every rank, since any one may run out alone


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tells whether an error is torch's or Python's for a lack of memory, or was caused by one."""
    if error is None:
        return False
    on_a_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)  # torch has no class for it
    return on_a_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError) or is_out_of_memory(error.__cause__)


def free_memory() -> None:
    """Frees what a failed attempt has left. Call it after the `except` block, whose traceback holds the tensors."""
    gc.collect()
    torch.cuda.empty_cache()


@dataclass(frozen=True)
class Fallback:
    """What a run has changed after running out of memory. Without `micro_batch_tokens`, it recomputes activations."""

    micro_batch_tokens: int | None
    needs_restart: bool


class Fallbacks:
    """The file in a run's folder that lists its fallbacks. Any rank may add a line, without waiting for the others."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "out_of_memory.jsonl"

    def add(self, fallback: Fallback) -> None:
        with durable.writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(asdict(fallback)) + "\n")

    def read(self) -> list[Fallback]:
        lines = self.path.read_text(encoding="utf-8").splitlines() if self.path.is_file() else []
        return [Fallback(**json.loads(line)) for line in lines if line.endswith("}")]
