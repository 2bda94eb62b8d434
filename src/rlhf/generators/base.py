"""What every option of the `generator` group provides."""

import os
from abc import abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import detokenize
from rlhf.errors import UserError
from rlhf.generators.transfer import expandable_segments_variable
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import ColocatedGenerator, Engine, Host, Ranks, WeightProvider, WeightSender
from rlhf.settings import Settings
from rlhf.types import StopReason


class SamplingSettings(Settings):
    """What decides a completion, whichever backend makes it."""

    max_new_tokens: PositiveInt
    temperature: PositiveFloat
    top_p: float = Field(gt=0, le=1)
    top_k: NonNegativeInt | None
    stop: list[Annotated[str, Field(min_length=1)]]
    eos_token_ids: list[NonNegativeInt] | None

    @field_validator("stop", "eos_token_ids", mode="before")
    @classmethod
    def _one_or_many(cls, given: object) -> object:
        return [given] if isinstance(given, str | int) else given


class GeneratorSettings(SamplingSettings):
    name: ClassVar[str]

    placement: Literal["auto", "shared", "own"]
    engines: PositiveInt | None
    max_restarts: NonNegativeInt
    max_gap: PositiveFloat | Literal["auto"] | None

    def chosen(self, device: torch.device) -> "GeneratorSettings":
        return self

    def gap_limit(self, dtype: torch.dtype) -> float | None:
        if self.max_gap != "auto":
            return self.max_gap
        return 0.01 if dtype == torch.float32 else 0.2

    def build_colocated(
        self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]
    ) -> ColocatedGenerator | None:
        """None for a backend that always has processes of its own."""
        return None

    def gpus_per_engine(self, pretrained: Pretrained, room: int, most: int) -> int:
        """`room` is the bytes of each that are free, and `most` how many a node has for engines."""
        return 1

    def transfer_backend(self, has_gpus: bool, is_shared: bool) -> Literal["ipc", "nccl"] | None:
        """How weights go from GPU to GPU, or None if they go through host memory."""
        return None

    def check_transfer(self, device: torch.device, is_shared: bool) -> None:
        """Refuses a setting of torch's allocator with which the engines couldn't be sent their weights."""
        variable = expandable_segments_variable(os.environ)
        if variable and self.transfer_backend(device.type == "cuda", is_shared) == "ipc":
            raise UserError(
                f"{variable} sets expandable_segments:True, but engines on the trainer's GPUs get their weights by "
                "CUDA IPC, which then needs a permission (pidfd_getfd) that most machines and containers deny.\n"
                f"Take that option out of {variable}. To keep it, set generator.transfer=host, which is slower, or "
                "generator.placement=own."
            )

    @abstractmethod
    def build_engine(self, plan: "EnginePlan", pretrained: Pretrained, eos_token_ids: Sequence[int]) -> Engine:
        """Called in the engine's process."""

    @abstractmethod
    def build_weight_sender(
        self, plan: "EnginePlan", policy: WeightProvider, hosts: Sequence[Host], ranks: Ranks
    ) -> WeightSender:
        """All ranks call this together, each with its own hosts."""


@dataclass(frozen=True)
class EnginePlan:
    gpus: int
    dtype: torch.dtype
    is_shared: bool  # with a trainer, which needs the memory back
    memory_share: float
    is_tied: bool | None  # None if it reads its weights from the model's files, and is sent none
    address: str  # of its rank


def stop_reason(
    token_ids: list[int], eos_token_ids: Set[int], stop: Sequence[str], tokenizer: PreTrainedTokenizerBase
) -> StopReason | None:
    """Whether the last token ends the response."""
    if token_ids[-1] in eos_token_ids:
        return "eos"
    if stop:
        # A token is at least a byte. One more is decoded because decoders strip a leading space.
        tail = detokenize(
            tokenizer, token_ids[-1 - max(len(text.encode()) for text in stop) :], keep_special_tokens=True
        )
        if any(text in tail for text in stop):
            return "stop"
    return None
