"""The source of the offline loops: a step is a round, which generates, scores, and keeps the best for training."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlhf.data.chat import PromptFormat
from rlhf.data.conversations import with_last_question
from rlhf.data.shapes.prompts import with_content
from rlhf.rollout.source import RolloutSource, scored
from rlhf.types import Branch, Chat, Group, Metrics, Prompt, Response, Scores, StepInfo

log = logging.getLogger(__name__)

Line = dict[str, Any]
Selection = Callable[[Group], list[tuple[Group, Line]]]  # what is trained on, each with its line in the round's file


def _rewarded(group: Group) -> list[tuple[float, Branch]]:
    return [(branch.reward, branch) for branch in group.branches if branch.reward is not None]


def _reward(candidate: tuple[float, Branch]) -> float:
    return candidate[0]


def _reply(branch: Branch) -> Any:
    """All the turns of an episode, whose `completion` is only the last."""
    return branch.record.get("turns", branch.record["completion"])


def best(least: float | None, group: Group) -> list[tuple[Group, Line]]:
    """The first wins a tie."""
    if not (candidates := [each for each in _rewarded(group) if least is None or _reward(each) >= least]):
        return []
    _, branch = max(candidates, key=_reward)
    return [(Group(group.prompt_ids, [branch]), branch.record | {"completion": _reply(branch)})]


def best_and_worst(group: Group) -> list[tuple[Group, Line]]:
    if len(set(map(_reward, candidates := _rewarded(group)))) < 2:
        return []
    sides = {"chosen": max(candidates, key=_reward)[1], "rejected": min(candidates, key=_reward)[1]}
    line = {"prompt": sides["chosen"].record["prompt"]}
    for name, branch in sides.items():
        line |= {name: _reply(branch), f"{name}_reward": branch.reward}
    return [(Group(group.prompt_ids, list(sides.values())), line)]


@dataclass(frozen=True)
class Condition:
    """Conditional SFT: each response is learnt after a prompt that states its reward, and sampled after `target`."""

    form: PromptFormat
    target: float

    def _stated(self, content: str | Chat, reward: float) -> str | Chat:
        return with_last_question(content, lambda question: f"{question} <rm_score>: {reward:.2f}")

    def asking(self, prompt: Prompt) -> Prompt:
        return with_content(prompt, self._stated(prompt.content, self.target), self.form)

    def __call__(self, group: Group) -> list[tuple[Group, Line]]:
        chosen = []
        for reward, branch in _rewarded(group):
            branch.record["prompt"] = content = self._stated(branch.record["prompt"], reward)
            chosen.append((Group(self.form.encode([self.form.render(content, "")])[0], [branch]), branch.record))
        return chosen


@dataclass
class RoundSource(RolloutSource):
    select: Selection
    keep: Callable[[int, Sequence[Line]], None]

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        drawn, metrics = super().collect(step_info)
        chosen = [each for group in drawn for each in self.select(group)]
        if not chosen:
            log.warning(
                "Round %d found nothing to train on: every prompt's rewards were equal, or too low.", step_info.done + 1
            )
        self.keep(step_info.done + 1, [line for _, line in chosen])
        return [group for group, _ in chosen], metrics | {"rows": len(chosen)}

    def _roll_out(
        self,
        prompts: Sequence[Prompt],
        samples: int,
        place: tuple[int | str, ...],
        step_info: StepInfo,
        sampling: Mapping[str, Any],
    ) -> tuple[list[Response], Scores]:
        if not isinstance(self.select, Condition):
            return super()._roll_out(prompts, samples, place, step_info, sampling)
        plain = list(prompts)
        asked = self.sampler(dict(enumerate(map(self.select.asking, plain))), samples, place, sampling)
        # Rewards don't see what was asked for.
        responses = [replace(response, prompt=plain[at // samples]) for at, response in enumerate(asked)]
        return responses, scored(responses, self.reward, step_info, self.sampler.progress)
