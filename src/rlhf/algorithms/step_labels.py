"""`label_steps`: a step is as good as the solutions that the model finishes from it. The lines train a `prm`."""

import logging
import statistics
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field, PositiveInt

from rlhf.algorithms.base import InferenceSettings, RunContext
from rlhf.algorithms.inference import inference_sampler, line_of, load_models, warn_of_unclosed_reasoning
from rlhf.algorithms.online import MOST_CHECKED, prompt_limit
from rlhf.data.chat import PromptFormat
from rlhf.data.loading import load_every_row
from rlhf.data.records import Records
from rlhf.data.shapes.completions import Solutions, response_of
from rlhf.errors import UserError
from rlhf.images.image import image_columns
from rlhf.protocols import Inference, Rewards, Workload
from rlhf.rollout.orders import Rollout
from rlhf.rollout.sampler import Sampler, response_metrics
from rlhf.rollout.source import score_groups
from rlhf.shares import own_share, sum_over_ranks
from rlhf.types import Completion, Line, Metrics, Prompt, Response, RolloutSize, StepInfo, by_prompt, responses_in

log = logging.getLogger(__name__)


class LabelStepsSettings(InferenceSettings):
    """`algorithm=label_steps` labels each step of a solution by sampling completions from it (arXiv:2312.08935)."""

    group_size: PositiveInt
    labels: Literal["hard", "soft"]
    pass_reward: float
    step_separator: str = Field(min_length=1)

    def inference(self, context: RunContext) -> Inference:
        if not context.rewards or context.has_episodes:
            raise UserError(
                "algorithm=label_steps needs a reward that checks answers, such as math, and no environment."
            )
        sampler = inference_sampler(context)
        form = sampler.form
        shape = Solutions(form, context.data, None, context.pretrained.vocabulary_size, self.step_separator)
        solutions, fingerprint = load_every_row(shape, context.progress)
        reward = context.build_rewards(context.rewards)
        reward.check([prompt for prompt, _ in solutions.evenly_spaced(MOST_CHECKED)])
        return _Labelling(self, context, solutions, form, prompt_limit(context), sampler, reward, fingerprint)


@dataclass(frozen=True)
class _Labelling:
    """The `Inference` of `algorithm=label_steps`."""

    settings: LabelStepsSettings
    context: RunContext
    solutions: Records[tuple[Prompt, list[str]]]
    form: PromptFormat
    limit: int | None
    sampler: Sampler
    reward: Rewards
    fingerprint: str

    def __len__(self) -> int:
        return len(self.solutions)

    def workload(self) -> Workload:
        """Counts a prompt for each step, since each is continued, and takes it to be as long as the whole solution."""
        rows = self.solutions.longest_first()
        batch = list(rows[: self.context.batch_size])
        longest = max(len(p.token_ids) + len(self.form.encode_part("".join(steps))) for p, steps in batch)
        most_steps = max(len(steps) for _, steps in batch)  # for every row, since the ranks take whole rows
        rollout = RolloutSize(len(batch) * most_steps, self.settings.group_size, longest)
        return Workload({"train": self.solutions}, rows, [rollout], self.reward)

    def load(self) -> None:
        load_models(self.context, self.sampler, self.reward)

    def lines(self, rows: range, step_info: StepInfo) -> tuple[list[Line], Metrics]:
        ranks = self.context.ranks
        solutions = {row: self.solutions[row] for row in own_share(ranks, rows)}
        trials = self._trials(solutions)
        warn_of_unclosed_reasoning((own[-1][0] for own in trials.values()), ranks)
        responses = [response for own in trials.values() for step in own for response in step]
        rewards = iter(score_groups(by_prompt(responses), self.reward, step_info, ranks, self.context.progress).values)
        lines = []
        for row, (prompt, steps) in solutions.items():
            labels = [self._label([next(rewards) for _ in step]) for step in trials[row]]
            # With a column of each name, a PRM couldn't tell which to read.
            listed = "steps" if "steps" in prompt.columns and "completions" not in prompt.columns else "completions"
            given = {"prompt": prompt.content, listed: steps} | image_columns(prompt.images)
            changed = {name: value for name, value in given.items() if prompt.columns.get(name) != value}
            lines.append(line_of(prompt, changed | {"labels": labels}))
        labels = [label for line in lines for label in line["labels"]]
        counts = sum_over_ranks(ranks, {"steps": len(labels), "unlabelled_steps": labels.count(None)})
        if missing := counts["unlabelled_steps"]:
            log.warning("%d steps get a label of null: they had no reward, or leave no room to go on from.", missing)
        return lines, {**counts, **response_metrics(responses, ranks)}

    def _trials(self, solutions: dict[int, tuple[Prompt, list[str]]]) -> dict[int, list[list[Response]]]:
        """Returns, for each step, whole solutions that go through it. The last step has only the given solution."""
        separator, size = self.settings.step_separator, self.settings.group_size
        begun: dict[tuple[int, int], Prompt] = {}
        for row, (prompt, steps) in solutions.items():
            for count in range(1, len(steps)):
                text = "".join(step + separator for step in steps[:count])
                token_ids = prompt.token_ids + self.form.encode_part(text)
                if self.limit is None or len(token_ids) <= self.limit:
                    begun[row, count] = replace(prompt, text=prompt.text + text, token_ids=token_ids)
        drawn = iter(responses_in(self.sampler.sample(begun, size, ("steps",), Rollout())))
        trials: dict[int, list[list[Response]]] = {}
        for row, (prompt, steps) in solutions.items():
            trials[row] = [
                [_whole(prompt, next(drawn)) for _ in range(size if (row, count) in begun else 0)]
                for count in range(1, len(steps))
            ]
            trials[row].append([response_of(prompt, separator.join(steps), self.form)])
        return trials

    def _label(self, rewards: list[float | None]) -> bool | float | None:
        if not (passes := [reward >= self.settings.pass_reward for reward in rewards if reward is not None]):
            return None
        return any(passes) if self.settings.labels == "hard" else statistics.fmean(passes)


def _whole(prompt: Prompt, rest: Response) -> Response:
    """Joins the given steps and their continuation into one response to the prompt."""
    token_ids = rest.all_token_ids[len(prompt.token_ids) :]
    text = rest.prompt.text[len(prompt.text) :] + rest.text
    completion = Completion(token_ids, rest.completion.logprobs, rest.completion.stop_reason)
    return replace(rest, prompt=prompt, completion=completion, text=text)
