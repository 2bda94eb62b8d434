"""The source for rejection sampling and iterative DPO: each step generates, scores, and keeps some for training."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlhf.data.chat import PromptFormat
from rlhf.data.conversations import with_last_question
from rlhf.data.shapes.prompts import with_content
from rlhf.images.illustrated import parts_of
from rlhf.images.markers import with_markers
from rlhf.rollout.orders import Rollout
from rlhf.rollout.sampler import SeedPath
from rlhf.rollout.source import RolloutSource, score_groups
from rlhf.shares import gather_on_first, locate
from rlhf.types import Branch, Chat, Group, Line, Metrics, Prompt, SampledGroup, Scores, StepInfo

log = logging.getLogger(__name__)

Selection = Callable[[Group], list[tuple[Group, Line]]]  # what is trained on, each with its line in the round's file


def _rewarded(group: Group) -> list[tuple[float, Branch]]:
    return [(branch.reward, branch) for branch in group.branches if branch.reward is not None]


def _reward(candidate: tuple[float, Branch]) -> float:
    return candidate[0]


def _reply(branch: Branch) -> Any:
    """Returns a response's text, or all the turns of an episode, whose `completion` is only the last."""
    turns = branch.record.get("turns")
    return branch.record["completion"] if turns is None else list(map(_as_data, turns))


def _as_data(turn: Line) -> Line:
    """Returns a turn with its images as parts of its content, which is where a row of data has them."""
    if "images" not in turn:
        return turn
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts_of(turn["content"])
    ]
    return {name: value for name, value in turn.items() if name != "images"} | {"content": parts}


def best(least: float | None, group: Group) -> list[tuple[Group, Line]]:
    """Selects the response with the highest reward, if that is at least `least`. The first wins a tie."""
    if not (candidates := [each for each in _rewarded(group) if least is None or _reward(each) >= least]):
        return []
    _, branch = max(candidates, key=_reward)
    return [(Group(group.prompt_ids, [branch]), branch.record | {"completion": _reply(branch)})]


def best_and_worst(group: Group) -> list[tuple[Group, Line]]:
    """Selects the best and the worst response as a preference pair, unless all rewards are equal."""
    if len(set(map(_reward, candidates := _rewarded(group)))) < 2:
        return []
    sides = {"chosen": max(candidates, key=_reward)[1], "rejected": min(candidates, key=_reward)[1]}
    line = {name: value for name, value in sides["chosen"].record.items() if name in ("prompt", "images")}
    for name, branch in sides.items():
        line |= {name: _reply(branch), f"{name}_reward": branch.reward}
    return [(Group(group.prompt_ids, list(sides.values())), line)]


@dataclass(frozen=True)
class ConditionOnReward:
    """Conditional SFT: each response is learnt after a prompt that states its reward, and sampled after `target`."""

    form: PromptFormat
    target: float

    def _stated(self, content: str | Chat, reward: float) -> str | Chat:
        return with_last_question(content, lambda question: f"{question} <rm_score>: {reward:.2f}")

    def with_target(self, prompt: Prompt) -> Prompt:
        """Returns the prompt to sample from, which states the wanted reward."""
        return with_content(prompt, self._stated(prompt.content, self.target), self.form)

    def __call__(self, group: Group) -> list[tuple[Group, Line]]:
        chosen = []
        for reward, branch in _rewarded(group):
            branch.record["prompt"] = content = self._stated(branch.record["prompt"], reward)
            text = self.form.render(with_markers(content, branch.images) if branch.images else content, "")
            chosen.append((Group(self.form.encode([text])[0], [branch]), branch.record))
        return chosen


@dataclass
class RoundSource(RolloutSource):
    """Trains on what `select` picks from each group, and gives the lines of each round's file to `keep`."""

    select: Selection
    keep: Callable[[int, Sequence[Line]], None]

    def collect(self, step_info: StepInfo) -> tuple[list[Group], Metrics]:
        drawn, metrics = super().collect(step_info)
        chosen = [each for group in drawn for each in self.select(group)]
        _, total = locate(self.ranks, len(chosen))
        if not total:
            log.warning(
                "Round %d found nothing to train on: every prompt's rewards were equal, or too low.", step_info.done + 1
            )
        lines = gather_on_first(self.ranks, [line for _, line in chosen])
        self.ranks.first(lambda: self.keep(step_info.done + 1, lines))
        return [group for group, _ in chosen], metrics | {"rows": total}

    def _roll_out(
        self, prompts: dict[int, Prompt], samples: int, path: SeedPath, step_info: StepInfo, sampling: Mapping[str, Any]
    ) -> tuple[list[SampledGroup], Scores]:
        """Under conditional SFT, the model sees the wanted reward in its prompt, and the rewards don't."""
        if not isinstance(self.select, ConditionOnReward):
            return super()._roll_out(prompts, samples, path, step_info, sampling)
        conditioned = {key: self.select.with_target(prompt) for key, prompt in prompts.items()}
        sampled = self.sampler.sample(conditioned, samples, path, Rollout(sampling))
        for group, plain in zip(sampled, prompts.values(), strict=True):
            group.responses = [replace(response, prompt=plain) for response in group.responses]
        return sampled, score_groups(sampled, self.reward, step_info, self.ranks, self.sampler.progress)
