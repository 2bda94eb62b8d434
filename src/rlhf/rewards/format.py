"""`reward=format`: rewards the form of a response, whatever its answer."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import field_validator

from rlhf.reasoning import TAGS
from rlhf.rewards.base import BaseReward, RewardContext, RewardSettings, compile_pattern
from rlhf.rewards.math_verifier.answers import last_boxed
from rlhf.types import Response, Scores, StepInfo

_ENDS_LIKE_GSM8K = re.compile(r"#### *-?\$?\d[\d,]*(\.\d+)?\s*\Z")


class FormatSettings(RewardSettings):
    """The keys of `reward=format`."""

    style: Literal["boxed", "gsm8k", "think"]
    pattern: str | None

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        compile_pattern(pattern or "")
        return pattern

    def build(self, name: str, context: RewardContext) -> "FormatReward":
        return FormatReward(self)


class FormatReward(BaseReward):
    """Gives 1 to a response that matches `pattern` or, without one, is written in `style`."""

    def __init__(self, settings: FormatSettings) -> None:
        self._settings = settings

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        return Scores([float(self._has_format(response)) for response in responses])

    def _has_format(self, response: Response) -> bool:
        if self._settings.pattern is not None:
            return re.search(self._settings.pattern, response.text, re.DOTALL) is not None
        if self._settings.style == "boxed":
            return last_boxed(response.answer) is not None
        if self._settings.style == "gsm8k":
            return _ENDS_LIKE_GSM8K.search(response.answer) is not None
        return _thinks_then_answers(response)


def _thinks_then_answers(response: Response) -> bool:
    """Returns whether the response is exactly one block of reasoning followed by an answer."""
    text = response.open_tag + response.text.lstrip()
    has_one_block = any(text.startswith(tag) and text.count(tag) == text.count(end) == 1 for tag, end in TAGS.items())
    return has_one_block and bool(response.reasoning and response.answer)
