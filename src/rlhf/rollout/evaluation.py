"""The `eval` keys, which say how an online run samples and grades its held-out prompts."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rlhf.data.records import Records
from rlhf.errors import UserError
from rlhf.settings import Settings
from rlhf.types import Metrics, Prompt, mean_of_present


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

    def pass_chances(self, rewards: Sequence[float | None]) -> Metrics:
        """Returns one prompt's pass@k for k = 1, 2, 4 and so on: the chance that k of its responses include a pass.

        That is None if the prompt has fewer than k responses, which it may if episodes have failed.
        """
        count, wrong = len(rewards), sum(reward is None or reward < self.pass_reward for reward in rewards)
        sizes = sorted({self.samples, *(1 << power for power in range(self.samples.bit_length()))})
        chances = {f"pass@{k}": 1 - math.comb(wrong, k) / math.comb(count, k) if count >= k else None for k in sizes}
        return chances if self.samples > 1 else {}

    def pass_rates(self, groups: Sequence[Sequence[float | None]]) -> Metrics:
        """Returns each pass@k as a mean over the prompts that have it."""
        chances = list(map(self.pass_chances, groups))
        return {name: mean_of_present(each[name] for each in chances) for name in self.pass_chances([])}


def standard_error(by_prompt: Sequence[Sequence[float | None]]) -> float | None:
    """Returns the standard error of the mean of all the values, or None if fewer than two prompts have any.

    A prompt's responses are alike, so it is the prompts that count as independent (arXiv:2411.00640).
    """
    clusters = [present for each in by_prompt if (present := [value for value in each if value is not None])]
    if (count := len(clusters)) < 2:
        return None
    total = sum(map(len, clusters))
    mean = math.fsum(map(math.fsum, clusters)) / total
    squares = math.fsum((math.fsum(each) - mean * len(each)) ** 2 for each in clusters)
    return math.sqrt(squares * count / (count - 1)) / total
