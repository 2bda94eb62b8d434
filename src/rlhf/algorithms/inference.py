"""`generate` and `score`, which train nothing and turn each row of the data into lines of output."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt

from rlhf.algorithms.base import InferenceSettings, Supplies
from rlhf.algorithms.online import check_vocabulary, prompt_room
from rlhf.algorithms.rollouts import prompt_format, rewards_of_tokens, sampler_and_format
from rlhf.data.completions import read_responses
from rlhf.data.prompts import fingerprint, read_prompts
from rlhf.errors import UserError
from rlhf.models.blueprint import LanguageBlueprint
from rlhf.protocols import Inference, Reward
from rlhf.rewards.base import RewardSupplies
from rlhf.rewards.weighted import WeightedRewards
from rlhf.rollout.sampler import PooledSampler, Sampler, measures, turns_of
from rlhf.rollout.source import scored
from rlhf.strategies.single import SingleStrategy
from rlhf.types import Clock, Metrics, Prompt, Response, Scores

log = logging.getLogger(__name__)

Line = dict[str, Any]


class GenerateSettings(InferenceSettings):
    group_size: PositiveInt
    keep: Literal["all", "best"]

    def inference(self, supplies: Supplies, resources: ExitStack) -> Inference:
        if self.keep == "best" and not supplies.rewards:
            raise UserError("algorithm.keep=best needs a reward to choose by, such as reward=math.")
        if supplies.model.lora.rank:
            raise UserError(
                "model.lora.rank starts a new adapter. To generate with a trained one, give it as model.path."
            )
        sampler, form = sampler_and_format(supplies)
        resources.callback(sampler.close)
        prompts = read_prompts(supplies.data, form)
        check_vocabulary(prompts, supplies.pretrained)
        limit = min(filter(None, (supplies.data.max_prompt_tokens, prompt_room(supplies))), default=None)
        fitting = {row: p for row, p in enumerate(prompts) if limit is None or len(p.token_ids) <= limit}
        _report_gaps(prompts, fitting, f"are longer than {limit} tokens", "completion")
        reward = None
        if supplies.rewards:
            reward = rewards_of_tokens(supplies, supplies.rewards, supplies.ranks.device, supplies.ranks)
            resources.enter_context(closing(reward)).check(list(fitting.values()))
        return _Generation(self, supplies, prompts, fitting, sampler, reward, fingerprint(prompts, form))


@dataclass(frozen=True)
class _Generation:
    settings: GenerateSettings
    supplies: Supplies
    prompts: Sequence[Prompt]
    fitting: Mapping[int, Prompt]
    sampler: Sampler
    reward: Reward | None
    fingerprint: str

    def __len__(self) -> int:
        return len(self.prompts)

    def load(self) -> None:
        if isinstance(self.sampler, PooledSampler) and not self.supplies.pretrained.is_an_adapter:
            return  # the engines read the model's files
        strategy, blueprint = self.supplies.strategy, LanguageBlueprint(self.supplies.pretrained)
        assert isinstance(strategy, SingleStrategy)
        self.sampler.load_weights(self.supplies.ranks.each(lambda: strategy.freeze(blueprint)))

    def lines(self, rows: range, clock: Clock) -> tuple[list[Line], Metrics]:
        size, keeps_all = self.settings.group_size, self.settings.keep == "all"
        responses = self.sampler({row: self.fitting[row] for row in rows if row in self.fitting}, size, ("rows",), {})
        scores = scored(responses, self.reward, clock, self.supplies.progress) if self.reward and responses else None
        results = (
            {"completion": each.text, "finished": each.completion.finished, **turns_of(each), **_verdict(scores, place)}
            for place, each in enumerate(responses)
        )
        lines = []
        for row in rows:
            group = [next(results) if row in self.fitting else {"completion": None} for _ in range(size)]
            lines += [_line(self.prompts[row], each) for each in (group if keeps_all else [max(group, key=_merit)])]
        return lines, (scores.metrics if scores else {}) | (measures(responses) if responses else {})


def _merit(result: Line) -> float:
    """The first wins a tie."""
    return float("-inf" if result.get("reward") is None else result["reward"])


class ScoreSettings(InferenceSettings):
    tokenize: bool

    def inference(self, supplies: Supplies, resources: ExitStack) -> Inference:
        if not supplies.rewards:
            raise UserError("reward: algorithm=score needs at least one. Choose one, such as reward=math.")
        if supplies.has_episodes:
            raise UserError("algorithm=score plays no episodes. Set environment=none, or choose algorithm=generate.")
        form = prompt_format(supplies) if self.tokenize else None
        prompts = read_prompts(supplies.data, form)
        responses = read_responses(prompts, supplies.data, form)
        _report_gaps(prompts, responses, "have no completion", "reward")
        if self.tokenize:
            reward = rewards_of_tokens(supplies, supplies.rewards, supplies.ranks.device, supplies.ranks)
        else:
            reward = WeightedRewards(supplies.rewards, supplies.ranks, RewardSupplies(None, supplies.ranks.device))
        resources.enter_context(closing(reward)).check([response.prompt for response in responses.values()])
        return _Scoring(supplies, prompts, responses, reward, fingerprint(prompts, form))


@dataclass(frozen=True)
class _Scoring:
    supplies: Supplies
    prompts: Sequence[Prompt]
    responses: Mapping[int, Response]
    reward: Reward
    fingerprint: str

    def __len__(self) -> int:
        return len(self.prompts)

    def load(self) -> None:
        """A reward has loaded whatever it needs."""

    def lines(self, rows: range, clock: Clock) -> tuple[list[Line], Metrics]:
        responses = {row: self.responses[row] for row in rows if row in self.responses}
        scores = scored(list(responses.values()), self.reward, clock, self.supplies.progress) if responses else None
        verdicts = {row: _verdict(scores, place) for place, row in enumerate(responses)}
        lines = [_line(self.prompts[row], verdicts.get(row, {"reward": None})) for row in rows]
        return lines, scores.metrics if scores else {}


def _report_gaps(prompts: Sequence[Prompt], usable: Mapping[int, object], cause: str, column: str) -> None:
    """Such rows keep their lines, so that the output stays in step with the input."""
    gaps = [prompt for row, prompt in enumerate(prompts) if row not in usable]
    if not usable:
        raise UserError(f"data.train: all {len(prompts)} rows {cause}, so there is nothing to do.")
    if gaps:
        log.warning(
            "data.train: %d rows %s, and get a %s of null. The first: %s.", len(gaps), cause, column, gaps[0].origin
        )


def _verdict(scores: Scores | None, place: int) -> Line:
    """Details such as the extracted `answer` go under `reward/`, clear of the data's own columns."""
    columns = scores.columns if scores else {}
    return {name if name.split("/")[0] == "reward" else f"reward/{name}": c[place] for name, c in columns.items()}


def _line(prompt: Prompt, results: Line) -> Line:
    """An input column moves to `input/` if it bears a result's name, or told of a completion that is replaced."""
    line = dict(prompt.columns)
    outdated = ("reward", "turns", "finished") if "completion" in results else ("reward",)
    for name in dict.fromkeys([*results, *(name for name in line if name.split("/")[0] in outdated)]):
        free = name
        while free in line:
            free = f"input/{free}"
        if free != name:
            line[free] = line.pop(name)
    return line | results
