"""The `eval` keys, which say how an online run samples and grades its held-out prompts."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rlhf.data.records import Records
from rlhf.errors import UserError
from rlhf.settings import Settings
from rlhf.types import Metrics, Prompt


class EvalSettings(Settings):
    """A sampling setting that is None stays as it is in training."""

    samples: PositiveInt
    pass_reward: float
    max_new_tokens: PositiveInt | None
    temperature: PositiveFloat | None
    top_p: Annotated[float, Field(gt=0, le=1)] | None
    top_k: NonNegativeInt | None

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling settings that differ from the training's."""
        return self.model_dump(exclude={"samples", "pass_reward"}, exclude_none=True)

    def check(self, sets: Iterable[Records[Prompt]], context_length: int | None) -> None:
        longest = max((prompts.lengths.max() for prompts in sets), default=0)
        if self.max_new_tokens and context_length and longest + self.max_new_tokens > context_length:
            raise UserError(
                f"eval.max_new_tokens: the longest held-out prompt leaves {context_length - longest} tokens of the "
                "model's context. Lower it, or data.max_prompt_tokens."
            )

    def pass_rates(self, groups: Sequence[Sequence[float | None]]) -> Metrics:
        """Returns pass@k for k = 1, 2, 4 and so on: the chance that k of a prompt's responses include a pass.

        A prompt counts only if it has k responses, which it may not if episodes have failed.
        """
        counts = [(len(each), sum(reward is None or reward < self.pass_reward for reward in each)) for each in groups]

        def rate(k: int) -> float | None:
            chances = [1 - math.comb(wrong, k) / math.comb(n, k) for n, wrong in counts if n >= k]
            return statistics.fmean(chances) if chances else None

        sizes = sorted({self.samples, *(1 << power for power in range(self.samples.bit_length()))})
        return {f"pass@{k}": rate(k) for k in sizes if self.samples > 1}
