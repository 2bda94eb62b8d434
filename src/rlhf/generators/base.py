"""What every option of the `generator` group provides."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from transformers import PreTrainedTokenizerBase

from rlhf.generators.sampling import SamplingSettings
from rlhf.protocols import Generator


class GeneratorSettings(SamplingSettings):
    name: ClassVar[str]

    @abstractmethod
    def build(self, tokenizer: PreTrainedTokenizerBase, eos_token_ids: Sequence[int]) -> Generator: ...
