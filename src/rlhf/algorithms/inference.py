"""`generate` and `score`, which train nothing and turn each row of the data into lines of output."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import PositiveInt

from rlhf.algorithms.base import InferenceSettings, RunContext
from rlhf.algorithms.online import MOST_CHECKED, prompt_limit
from rlhf.data.chat import PromptFormat
from rlhf.data.loading import load_every_row
from rlhf.data.records import Records
from rlhf.data.shapes.completions import Completions, response_of
from rlhf.data.shapes.prompts import Prompts
from rlhf.errors import UserError
from rlhf.models.spec import LanguageModelSpec
from rlhf.protocols import Inference, Ranks, Rewards, Workload
from rlhf.reasoning import TAGS
from rlhf.rollout.orders import Rollout
from rlhf.rollout.sampler import Sampler, episode_columns
from rlhf.rollout.source import rollout_size, score_groups
from rlhf.shares import gather_all, own_share
from rlhf.strategies.single import SingleStrategy
from rlhf.types import Line, Metrics, Prompt, Response, SampledGroup, Scores, StepInfo, by_prompt

log = logging.getLogger(__name__)

# `score` has no chat template as a rule, so `generate` records in this column the tag that the template opened.
_OPEN_TAG = "reasoning_opened_by"


class GenerateSettings(InferenceSettings):
    """`algorithm=generate` writes responses to the data's prompts, with their rewards if any are chosen."""

    group_size: PositiveInt
    keep: Literal["all", "best"]

    def inference(self, context: RunContext) -> Inference:
        if self.keep == "best" and not context.rewards:
            raise UserError("algorithm.keep=best needs a reward to choose by, such as reward=math.")
        reward = context.build_rewards(context.rewards) if context.rewards else None
        sampler = inference_sampler(context, reward)
        shape = Prompts(sampler.form, context.data, None, context.pretrained.vocabulary_size)
        prompts, fingerprint = load_every_row(shape, context.progress, context.environment)
        limit = prompt_limit(context) or int(prompts.lengths.max())
        fitting = _fitting(prompts, limit)
        if reward is not None:
            reward.check(list(fitting.evenly_spaced(MOST_CHECKED)))
        return _Generation(self, context, prompts, limit, sampler, reward, fingerprint)


def inference_sampler(context: RunContext, reward: Rewards | None = None) -> Sampler:
    """Builds the sampler of a job that trains nothing."""
    if context.model.lora.rank:
        raise UserError("model.lora.rank starts a new adapter. To generate with a trained one, give it as model.path.")
    return context.build_sampler(reward)


def load_models(context: RunContext, sampler: Sampler, reward: Rewards | None) -> None:
    """Loads the reward models, and the policy unless engines read it for themselves."""
    if reward is not None:
        reward.load()
    if sampler.has_own_weights and not context.pretrained.is_an_adapter:
        return  # the engines read the model's files
    strategy, spec = context.strategy, LanguageModelSpec(context.pretrained)
    assert isinstance(strategy, SingleStrategy)
    sampler.load_weights(strategy.freeze(spec))


def _fitting(prompts: Records[Prompt], limit: int) -> Records[Prompt]:
    """Returns the prompts that aren't too long. The others still get lines, to keep the output in step."""
    cause = f"rows are longer than {limit} tokens"
    if len(long := prompts[prompts.lengths > limit]) == len(prompts):
        raise UserError(f"data.train: all {len(prompts)} {cause}, so there is nothing to do.")
    if long:
        log.warning("data.train: %d %s, and get a completion of null. The first: %s.", len(long), cause, long[0].origin)
    return prompts[prompts.lengths <= limit]


@dataclass(frozen=True)
class _Generation:
    """The `Inference` of `algorithm=generate`."""

    settings: GenerateSettings
    context: RunContext
    prompts: Records[Prompt]
    limit: int
    sampler: Sampler
    reward: Rewards | None
    fingerprint: str

    def __len__(self) -> int:
        return len(self.prompts)

    def workload(self) -> Workload:
        rows = self.prompts[self.prompts.lengths <= self.limit].longest_first()
        rollout = rollout_size(rows[: self.context.batch_size], self.settings.group_size)
        return Workload({"train": self.prompts}, rows, [rollout], self.reward)

    def load(self) -> None:
        load_models(self.context, self.sampler, self.reward)

    def lines(self, rows: range, step_info: StepInfo) -> tuple[list[Line], Metrics]:
        size, keeps_all = self.settings.group_size, self.settings.keep == "all"
        ranks, progress = self.context.ranks, self.context.progress
        prompts = {row: self.prompts[row] for row in own_share(ranks, rows)}
        fitting = {row: prompt for row, prompt in prompts.items() if len(prompt.token_ids) <= self.limit}
        sampled = self.sampler.sample(fitting, size, ("rows",), Rollout({}, step_info))
        scores = score_groups(sampled, self.reward, step_info, ranks, progress) if self.reward else Scores([])
        groups = dict(zip(fitting, results_of(sampled, scores), strict=True))
        lines = []
        for row, prompt in prompts.items():
            results = groups.get(row, [{"completion": None}] * size)
            lines += [
                line_of(prompt, each) for each in (results if keeps_all else [max(results, key=_reward_or_lowest)])
            ]
        return lines, scores.metrics | self.sampler.metrics(sampled)


def results_of(groups: Sequence[SampledGroup], scores: Scores) -> list[list[Line]]:
    """Returns, for each group, what each of its responses and failed episodes adds to the row's columns."""
    places = itertools.count()
    return [
        [_completion_columns(each) | _reward_columns(scores, next(places)) for each in group.responses]
        + [{"completion": None, "failure": cause} for cause in group.failures]
        for group in groups
    ]


def _completion_columns(response: Response) -> Line:
    opened = {_OPEN_TAG: response.open_tag} if response.open_tag else {}
    return {
        "completion": response.text,
        "finished": response.completion.finished,
        **opened,
        **episode_columns(response),
    }


def _reward_or_lowest(result: Line) -> float:
    """Returns what `keep=best` compares a prompt's responses by. The first wins a tie."""
    return float("-inf" if result.get("reward") is None else result["reward"])


class ScoreSettings(InferenceSettings):
    """`algorithm=score` writes the rewards of completions that the data already has."""

    tokenize: bool

    def inference(self, context: RunContext) -> Inference:
        if not context.rewards:
            raise UserError("reward: algorithm=score needs at least one. Choose one, such as reward=math.")
        if context.has_episodes:
            raise UserError("algorithm=score plays no episodes. Set environment=none, or choose algorithm=generate.")
        form = context.prompt_format() if self.tokenize else None
        rows, fingerprint = load_every_row(Completions(form, context.data, None, None), context.progress)
        reward = context.build_rewards(context.rewards, has_tokens=self.tokenize)
        shown = [prompt for prompt, text in rows.evenly_spaced(MOST_CHECKED) if text is not None]
        reward.check(shown or [rows[0][0]])
        return _Scoring(context, rows, form, reward, fingerprint)


@dataclass(frozen=True)
class _Scoring:
    """The `Inference` of `algorithm=score`."""

    context: RunContext
    rows: Records[tuple[Prompt, str | None]]
    form: PromptFormat | None
    reward: Rewards
    fingerprint: str

    def __len__(self) -> int:
        return len(self.rows)

    def workload(self) -> Workload:
        return Workload({"train": self.rows}, self.rows.longest_first(), rewards=self.reward)

    def load(self) -> None:
        self.reward.load()

    def lines(self, rows: range, step_info: StepInfo) -> tuple[list[Line], Metrics]:
        ranks, progress = self.context.ranks, self.context.progress
        given = {row: self.rows[row] for row in own_share(ranks, rows)}
        responses = {row: self._response(prompt, text) for row, (prompt, text) in given.items() if text is not None}
        warn_of_unclosed_reasoning(responses.values(), ranks)
        scores = score_groups(by_prompt(list(responses.values())), self.reward, step_info, ranks, progress)
        verdicts = {row: _reward_columns(scores, place) for place, row in enumerate(responses)}
        lines = [line_of(prompt, verdicts.get(row, {"reward": None})) for row, (prompt, _) in given.items()]
        return lines, scores.metrics

    def _response(self, prompt: Prompt, text: str) -> Response:
        response, tag = response_of(prompt, text, self.form), str(prompt.columns.get(_OPEN_TAG))
        if self.form is None and tag in TAGS and not response.open_tag:
            return replace(response, prompt=replace(prompt, text=prompt.text + tag))
        return response


def warn_of_unclosed_reasoning(given: Iterable[Response], ranks: Ranks) -> None:
    """Warns of the data's finished completions that aren't written for a template that opens the reasoning."""
    own = [each for each in given if each.open_tag and each.completion.finished and each.split.open_tag]
    if unclosed := gather_all(ranks, [(each.open_tag, each.prompt.origin) for each in own]):
        tag, origin = unclosed[0]
        log.warning(
            "%d completions have no answer, because the prompt opens %s and they never close it. The first: %s.\n"
            "If they are answers, begin them with %s, or use a chat template that opens no reasoning.",
            *(len(unclosed), tag, origin, TAGS[tag]),
        )


def _reward_columns(scores: Scores, place: int) -> Line:
    """Returns one response's rewards. Details such as `answer` go under `reward/`, clear of the data's columns."""
    columns = scores.columns
    return {name if name.split("/")[0] == "reward" else f"reward/{name}": c[place] for name, c in columns.items()}


def line_of(prompt: Prompt, results: Line) -> Line:
    """Returns a row's own columns with its results added.

    An input column moves to `input/` if it bears a result's name, or told of a completion that is now replaced.
    """
    line = dict(prompt.columns)
    outdated = ["reward", "turns", "finished", _OPEN_TAG] if "completion" in results else ["reward"]
    if "completion" in results and line.get("completion", "") is None:
        outdated.append("failure")
    for name in dict.fromkeys([*results, *(name for name in line if name.split("/")[0] in outdated)]):
        free = name
        while free in line:
            free = f"input/{free}"
        if free != name:
            line[free] = line.pop(name)
    return line | results
