"""The settings that every `generator=` option has, and the rule by which all of them end a response."""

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
from rlhf.models.lora import LoraSettings
from rlhf.models.pretrained import Pretrained
from rlhf.protocols import ColocatedGenerator, Engine, Handle, Ranks, WeightProvider, WeightSender
from rlhf.settings import Settings
from rlhf.types import StopReason


class SamplingSettings(Settings):
    """The keys that decide what is sampled, whichever backend samples it."""

    max_new_tokens: PositiveInt
    temperature: PositiveFloat
    top_p: float = Field(gt=0, le=1)
    top_k: NonNegativeInt | None
    stop: list[Annotated[str, Field(min_length=1)]]
    eos_token_ids: list[NonNegativeInt] | None

    @field_validator("stop", "eos_token_ids", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str | int) else value


class GeneratorSettings(SamplingSettings):
    """The keys that all backends share, and the methods with which a run builds a backend.

    A backend runs either colocated, in the trainer's process and on its weights, or as engines: processes with their
    own copy of the model, to which new weights are sent.
    """

    name: ClassVar[str]

    placement: Literal["auto", "shared", "own"]
    engines: PositiveInt | None
    max_restarts: NonNegativeInt
    max_gap: PositiveFloat | Literal["auto"] | None
    replay_routing: bool = False

    def chosen(self, device: torch.device) -> "GeneratorSettings":
        """Returns the settings of the backend to use on this device, which resolves `generator=auto`."""
        return self

    def gap_limit(self, dtype: torch.dtype) -> float | None:
        """Returns how far the sampler's log-probs may be from the trainer's on average, or None for no limit."""
        if self.max_gap != "auto":
            return self.max_gap
        return 0.01 if dtype == torch.float32 else 0.2

    def build_colocated(
        self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]
    ) -> ColocatedGenerator | None:
        """Returns a generator for the trainer's own process, or None if the backend can only run as engines."""
        return None

    def gpus_per_engine(self, pretrained: Pretrained, free_bytes: int, max_gpus: int) -> int:
        """Returns how many GPUs an engine takes, if each has `free_bytes` and a node has `max_gpus` for engines."""
        return 1

    def transfer_backend(self, has_gpus: bool, is_shared: bool) -> Literal["ipc", "nccl"] | None:
        """Returns how weights go from GPU to GPU, or None if they go through host memory."""
        return None

    def adapter_room(
        self, pretrained: Pretrained, lora: LoraSettings, dtype: torch.dtype, has_gpus: bool
    ) -> int | None:
        """Returns the LoRA rank that engines make room for, if they are sent only the adapter and else None."""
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
        """Builds an engine. This is called in the engine's own process."""

    @abstractmethod
    def build_weight_sender(
        self,
        plan: "EnginePlan",
        policy: WeightProvider,
        engines: Sequence[Handle],
        ranks: Ranks,
        pretrained: Pretrained,
    ) -> WeightSender:
        """Builds what sends the policy's weights to engines. All ranks call it together, each for its own engines."""


@dataclass(frozen=True)
class EnginePlan:
    """The hardware that each engine gets, and how it gets its weights."""

    gpus: int  # 0 on a CPU
    dtype: torch.dtype
    is_shared: bool  # whether a trainer uses the same GPUs, and needs their memory back
    memory_share: float  # the fraction of each GPU's memory that the engine may take
    # Whether the policy's head is tied to its embeddings. None if the engine reads its weights from files.
    is_tied: bool | None
    address: str  # of the rank that sends the weights


def stop_reason(
    token_ids: list[int], eos_token_ids: Set[int], stop: Sequence[str], tokenizer: PreTrainedTokenizerBase
) -> StopReason | None:
    """Returns why the last token ends the response, or None if the response goes on."""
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
