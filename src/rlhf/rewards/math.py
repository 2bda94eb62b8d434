"""Rewards a final answer that equals the label's."""

import logging
import math
import re
import statistics
from collections.abc import Sequence
from decimal import Decimal

from pydantic import PositiveFloat

from rlhf.errors import UserError
from rlhf.rewards.base import RewardContext, RewardSettings
from rlhf.rewards.math_verifier import exact
from rlhf.rewards.math_verifier.answers import LONGEST_ANSWER, boxed_answers, label_answer, response_answer
from rlhf.rewards.math_verifier.notation import normalize
from rlhf.rewards.math_verifier.symbolic import SymbolicVerifier
from rlhf.types import Prompt, Response, Scores, StepInfo

log = logging.getLogger(__name__)

_LONGEST_BARE_LABEL = 300
_SENTENCE = re.compile(r"(?:(?<![\\A-Za-z])[A-Za-z]{2,} .*?){3}")


class MathSettings(RewardSettings):
    require_finished: bool
    timeout_seconds: PositiveFloat

    def build(self, name: str, context: RewardContext) -> "MathReward":
        return MathReward(name, self)


class MathReward:
    def __init__(self, name: str, settings: MathSettings) -> None:
        self._name = name
        self._require_finished = settings.require_finished
        self._verifier = SymbolicVerifier(settings.timeout_seconds)

    def check(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            if complaint := _complaint_about(prompt.label):
                raise UserError(
                    f"{prompt.origin}: reward.{self._name} needs an answer to compare with, but {complaint}. "
                    f"The columns are {', '.join(map(repr, prompt.columns))}.\n"
                    "Mend the row, name the right column with data.columns.label=NAME, or choose another reward."
                )
        if sentences := [prompt for prompt in prompts if _SENTENCE.search(_wanted(prompt.label))]:
            log.warning(
                "reward.%s: %d labels are sentences that mark no answer, so a right one may earn 0. The first: %s.",
                self._name,
                len(sentences),
                sentences[0].origin,
            )
        if scattered := [prompt for prompt in prompts if len(set(boxed_answers(str(prompt.label)))) > 1]:
            log.warning(
                "reward.%s: %d labels box different answers in separate sentences, and only the last counts. "
                "If all are wanted, put them in one box. The first: %s.",
                self._name,
                len(scattered),
                scattered[0].origin,
            )

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        answers, verdicts = self._judge(responses)
        values: list[float | None] = [
            float(bool(verdict) and (response.completion.finished or not self._require_finished))
            for verdict, response in zip(verdicts, responses, strict=True)
        ]
        if undecided := verdicts.count(None):
            log.warning("reward.%s: %d answers couldn't be checked in time, and earn 0.", self._name, undecided)
        counts = {f"reward/{self._name}/undecided": undecided}
        return Scores(values, {"answer": answers}, {"accuracy": statistics.fmean(map(bool, verdicts))}, counts)

    def _judge(self, responses: Sequence[Response]) -> tuple[list[str | None], list[bool | None]]:
        labels = [normalize(_wanted(response.prompt.label)) for response in responses]
        answers = [
            response_answer(response.answer, numeric=bool(exact.readings(label))) or None
            for response, label in zip(responses, labels, strict=True)
        ]
        pairs = [
            exact.comparable(normalize(answer) if answer and len(answer) <= LONGEST_ANSWER else "", label)
            for answer, label in zip(answers, labels, strict=True)
        ]
        verdicts = {pair: exact.decide(*pair) for pair in pairs}
        hard = [pair for pair, verdict in verdicts.items() if verdict is None]
        verdicts |= zip(hard, self._verifier.decide(hard), strict=True)
        return answers, [verdicts[pair] for pair in pairs]

    def close(self) -> None:
        self._verifier.close()


def _wanted(label: object) -> str:
    """A float is written out, since LaTeX would read the e of 1e-06 as Euler's number."""
    return f"{Decimal(repr(label)):f}" if isinstance(label, float) else label_answer(str(label))


def _complaint_about(label: object) -> str | None:
    if label is None or (isinstance(label, str) and not label.strip()):
        return "this row has no label"
    if type(label) not in (str, int, float) or (isinstance(label, float) and not math.isfinite(label)):
        return f"its label, {label!r:.60}, is neither text nor a finite number"
    if len(_wanted(label)) > _LONGEST_BARE_LABEL:
        return r"its label is a long text that marks no answer with \boxed{} or ####"
    return None
