"""Rewards the form of a response, whatever its answer."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import field_validator

from rlhf.rewards.answers import after_thinking, last_boxed
from rlhf.rewards.base import RewardSettings, RewardSupplies
from rlhf.types import Clock, Prompt, Response, Scores

_ENDS_LIKE_GSM8K = re.compile(r"#### *-?\$?\d[\d,]*(\.\d+)?\s*\Z")


class FormatSettings(RewardSettings):
    style: Literal["boxed", "gsm8k", "think"]
    pattern: str | None

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"this is no regular expression: {error}") from error
        return pattern

    def build(self, name: str, supplies: RewardSupplies) -> "FormatReward":
        return FormatReward(self)


class FormatReward:
    def __init__(self, settings: FormatSettings) -> None:
        self._settings = settings

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Any data will do."""

    def score(self, responses: Sequence[Response], clock: Clock) -> Scores:
        return Scores([float(self._fits(response)) for response in responses])

    def _fits(self, response: Response) -> bool:
        if self._settings.pattern is not None:
            return re.search(self._settings.pattern, response.text, re.DOTALL) is not None
        if self._settings.style == "boxed":
            return last_boxed(after_thinking(response.text)) is not None
        if self._settings.style == "gsm8k":
            return _ENDS_LIKE_GSM8K.search(response.text) is not None
        # Some chat templates open the tag themselves.
        opened = "<think>" if response.prompt.text.rstrip().endswith("<think>") else ""
        return _thinks_then_answers(opened + response.text.strip())

    def close(self) -> None:
        """Nothing is held."""


def _thinks_then_answers(text: str) -> bool:
    if not text.startswith("<think>") or text.count("<think>") != 1 or text.count("</think>") != 1:
        return False
    return all(part.strip() for part in text.removeprefix("<think>").split("</think>"))
