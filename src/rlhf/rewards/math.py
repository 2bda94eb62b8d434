"""`reward=math`: gives 1 to a response whose final answer equals the label's.

The checking is in `math_verifier`. `answers.py` finds the final answer, `notation.py` rewrites it in one spelling, and
`exact.py` compares numbers, words and choices. What needs algebra goes through `symbolic.py` to `equivalence.py`.
"""

import logging
import math
import re
import statistics
from collections.abc import Sequence
from decimal import Decimal

from pydantic import PositiveFloat

from rlhf.errors import UserError
from rlhf.rewards.base import BaseReward, RewardContext, RewardSettings
from rlhf.rewards.math_verifier import exact
from rlhf.rewards.math_verifier.answers import LONGEST_ANSWER, boxed_answers, label_answer, response_answer
from rlhf.rewards.math_verifier.notation import normalize
from rlhf.rewards.math_verifier.symbolic import SymbolicVerifier
from rlhf.types import Prompt, Response, Scores, StepInfo

log = logging.getLogger(__name__)

_LONGEST_BARE_LABEL = 300
_SENTENCE = re.compile(r"(?:(?<![\\A-Za-z])[A-Za-z]{2,} .*?){3}")


class MathSettings(RewardSettings):
    """The keys of `reward=math`."""

    require_finished: bool
    timeout_seconds: PositiveFloat

    def build(self, name: str, context: RewardContext) -> "MathReward":
        return MathReward(name, self)


class MathReward(BaseReward):
    """Compares each response's final answer with its label, and logs the accuracy."""

    def __init__(self, name: str, settings: MathSettings) -> None:
        self._name = name
        self._require_finished = settings.require_finished
        self._verifier = SymbolicVerifier(settings.timeout_seconds)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses a row with no usable label, and warns of labels that may make a right answer earn 0."""
        for prompt in prompts:
            if problem := _label_problem(prompt.label):
                raise UserError(
                    f"{prompt.origin}: reward.{self._name} needs an answer to compare with, but {problem}. "
                    f"The columns are {', '.join(map(repr, prompt.columns))}.\n"
                    "Mend the row, name the right column with data.columns.label=NAME, or choose another reward."
                )
        if sentences := [prompt for prompt in prompts if _SENTENCE.search(_expected_answer(prompt.label))]:
            log.warning(
                "reward.%s: %d labels are sentences that mark no answer, so a right one may earn 0. The first: %s.",
                self._name,
                len(sentences),
                sentences[0].origin,
            )
        if several_boxes := [prompt for prompt in prompts if len(set(boxed_answers(str(prompt.label)))) > 1]:
            log.warning(
                "reward.%s: %d labels box different answers in separate sentences, and only the last counts. "
                "If all are wanted, put them in one box. The first: %s.",
                self._name,
                len(several_boxes),
                several_boxes[0].origin,
            )

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        answers, verdicts = self._check_answers(responses)
        values: list[float | None] = [
            float(bool(verdict) and (response.completion.finished or not self._require_finished))
            for verdict, response in zip(verdicts, responses, strict=True)
        ]
        if undecided := verdicts.count(None):
            log.warning("reward.%s: %d answers couldn't be checked in time, and earn 0.", self._name, undecided)
        counts = {f"reward/{self._name}/undecided": undecided}
        right = [float(bool(verdict)) for verdict in verdicts]
        return Scores(
            values, {"answer": answers}, {"accuracy": statistics.fmean(right)}, counts, terms={"accuracy": [*right]}
        )

    def _check_answers(self, responses: Sequence[Response]) -> tuple[list[str | None], list[bool | None]]:
        """Returns each response's final answer, and whether it is right. None says that the check ran out of time."""
        labels = [normalize(_expected_answer(response.prompt.label)) for response in responses]
        answers = [
            response_answer(response.answer, numeric=bool(exact.numeric_values(label))) or None
            for response, label in zip(responses, labels, strict=True)
        ]
        pairs = [
            exact.comparable_parts(normalize(answer) if answer and len(answer) <= LONGEST_ANSWER else "", label)
            for answer, label in zip(answers, labels, strict=True)
        ]
        verdicts = {pair: exact.decide(*pair) for pair in pairs}
        need_algebra = [pair for pair, verdict in verdicts.items() if verdict is None]
        verdicts |= zip(need_algebra, self._verifier.decide(need_algebra), strict=True)
        return answers, [verdicts[pair] for pair in pairs]

    def close(self) -> None:
        self._verifier.close()


def _expected_answer(label: object) -> str:
    """Returns the label's answer. A float is written out, since LaTeX would read the e of 1e-06 as Euler's number."""
    return f"{Decimal(repr(label)):f}" if isinstance(label, float) else label_answer(str(label))


def _label_problem(label: object) -> str | None:
    """Returns why a label can't be used, as part of a sentence, or None if it can."""
    if label is None or (isinstance(label, str) and not label.strip()):
        return "this row has no label"
    if type(label) not in (str, int, float) or (isinstance(label, float) and not math.isfinite(label)):
        return f"its label, {label!r:.60}, is neither text nor a finite number"
    if len(_expected_answer(label)) > _LONGEST_BARE_LABEL:
        return r"its label is a long text that marks no answer with \boxed{} or ####"
    return None
