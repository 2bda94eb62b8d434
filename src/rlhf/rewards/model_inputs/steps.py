"""Splits a response into steps, for a process reward model."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import PromptFormat, as_text
from rlhf.data.shapes.steps import step_tokens
from rlhf.images.processor import framed
from rlhf.models.classifier import ScoreQuery
from rlhf.rewards.model_inputs.images import last_tokens, measured_by, with_image_places
from rlhf.rewards.model_inputs.segments import count_tokens_until
from rlhf.types import Response

StepAggregation = Literal["min", "mean", "last", "product"]
STEP_AGGREGATIONS: dict[StepAggregation, Callable[[Sequence[float]], float]] = {
    "min": min,
    "mean": statistics.fmean,
    "last": lambda scores: scores[-1],
    "product": math.prod,
}


@dataclass(frozen=True)
class StepEncoder:
    """Encodes a response's steps as `algorithm=prm` encodes those that it trains on."""

    form: PromptFormat
    separator: str
    max_tokens: int | None

    def _split(self, text: str) -> list[tuple[str, int]]:
        """Returns each step with the offset of its end in the text. A blank response is one blank step."""
        parts = text.split(self.separator)
        ends = (end - len(self.separator) for end in accumulate(len(part + self.separator) for part in parts))
        return [(part, end) for part, end in zip(parts, ends, strict=True) if part.strip()] or [("", 0)]

    def queries(self, response: Response) -> tuple[list[ScoreQuery], bool]:
        """Returns what to score for each step, and whether `max_tokens` cut off the start of any."""
        images = measured_by(self.form.processor, response)
        response = with_image_places(response, self.form) if response.images else response
        if self.form.template and not self.form.is_formatted(content := response.prompt.content):
            text = self.form.render(content, response.prompt.origin)
        else:
            text = framed(as_text(response.prompt.content), self.form.processor)
        steps = [step for step, _ in self._split(response.text)]
        ids, is_end = step_tokens(self.form, self.form.encode([text])[0], steps, self.separator)
        ends = [position for position, marked in enumerate(is_end) if marked]
        if self.max_tokens is None or len(ids) <= self.max_tokens:
            return [ScoreQuery(ids, end, images) for end in ends], False
        windows = [last_tokens(ids[: end + 1], self.max_tokens, images) for end in ends]
        return [ScoreQuery(window, len(window) - 1, images) for window in windows], True

    def early_rewards(
        self, response: Response, scores: Sequence[float], policy_tokenizer: PreTrainedTokenizerBase
    ) -> dict[int, float]:
        """Returns the score of each step but the last, by the position of the policy's token that ends the step."""
        by_position: dict[int, float] = {}
        for (_, end), score in zip(self._split(response.text)[:-1], scores, strict=False):
            if (count := count_tokens_until(response, end, policy_tokenizer)) < len(response.completion.token_ids):
                by_position[count - 1] = by_position.get(count - 1, 0.0) + score
        return by_position
