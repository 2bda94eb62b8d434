"""What every option of the `generator` group provides."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from transformers import PreTrainedTokenizerBase

from rlhf.protocols import Generator
from rlhf.settings import Settings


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

    @abstractmethod
    def build(self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]) -> Generator: ...
