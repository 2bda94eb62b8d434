"""`evaluate`, which trains nothing and measures a model on the held-out sets."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from rlhf.algorithms.base import InferenceSettings, RunContext
from rlhf.algorithms.inference import inference_sampler, line_of, load_models, results_of
from rlhf.algorithms.online import MOST_CHECKED, prompt_limit
from rlhf.data.loading import load_eval_sets
from rlhf.data.records import Records
from rlhf.data.shapes.prompts import Prompts
from rlhf.errors import UserError
from rlhf.protocols import Inference, Rewards, Workload
from rlhf.rollout.evaluation import standard_error
from rlhf.rollout.sampler import Sampler, response_terms
from rlhf.rollout.source import EvaluatedSet, evaluate_set, roll_out, rollout_size
from rlhf.shares import gather_all, gather_on_first
from rlhf.types import Line, Metrics, Prompt, StepInfo


class EvaluateSettings(InferenceSettings):
    """`algorithm=evaluate` logs what a training run's evaluation would, with the standard error of each mean."""

    evaluates: ClassVar[bool] = True

    def inference(self, context: RunContext) -> Inference:
        if not context.rewards:
            raise UserError("reward: algorithm=evaluate needs at least one. Choose one, such as reward=math.")
        reward = context.build_rewards(context.rewards)
        sampler = inference_sampler(context, reward)
        shape = Prompts(sampler.form, context.data, prompt_limit(context), context.pretrained.vocabulary_size)
        sets, fingerprint = load_eval_sets(shape, context.progress, context.environment)
        if not sets:
            raise UserError("algorithm=evaluate needs held-out data. Set data.eval, or data.holdout.")
        for prompts in sets.values():
            reward.check(list(prompts.evenly_spaced(MOST_CHECKED)))
        context.evaluation.check(sets.values(), context.pretrained.context_length)
        return _Evaluation(context, sets, sampler, reward, fingerprint)


@dataclass(frozen=True)
class _Evaluation:
    """The `Inference` of `algorithm=evaluate`. `sets` are by the prefixes of their metrics."""

    context: RunContext
    sets: Mapping[str, Records[Prompt]]
    sampler: Sampler
    reward: Rewards
    fingerprint: str

    def __len__(self) -> int:
        return sum(map(len, self.sets.values()))

    def workload(self) -> Workload:
        settings, sets = self.context.evaluation, {prefix.rstrip("/"): each for prefix, each in self.sets.items()}
        rollouts = [rollout_size(each, settings.samples, settings.max_new_tokens) for each in sets.values()]
        return Workload(sets, Records.joined(list(sets.values())).longest_first(), rollouts, self.reward)

    def load(self) -> None:
        load_models(self.context, self.sampler, self.reward)

    def lines(self, rows: range, step_info: StepInfo) -> tuple[list[Line], Metrics]:
        """Does every set at once. The first rank returns all the lines, so that each set's stay together."""
        lines, metrics = list[Line](), Metrics()
        sample_and_score = partial(roll_out, self.sampler, self.reward)
        for prefix, records in self.sets.items():
            found = evaluate_set(prefix, records, self.context.evaluation, self.sampler, sample_and_score, step_info)
            metrics |= {prefix + name: value for name, value in (found.metrics | self._errors(found)).items()}
            own = [
                line_of(prompt, {"set": prefix.rstrip("/")} | result)
                for prompt, results in zip(found.prompts, results_of(found.groups, found.scores), strict=True)
                for result in results
            ]
            lines += gather_on_first(self.context.ranks, own)
        return lines, metrics

    def _errors(self, found: EvaluatedSet) -> Metrics:
        """Returns the standard error of each mean that has a term for each response or prompt."""
        by_prompt = []
        for group, scores in zip(found.groups, found.scores_by_group, strict=True):
            passes = self.context.evaluation.pass_chances(scores.values)
            by_prompt.append(scores.terms | response_terms(group.responses) | {k: [p] for k, p in passes.items()})
        by_prompt = gather_all(self.context.ranks, by_prompt)
        return {
            f"{name}_stderr": standard_error([terms.get(name, []) for terms in by_prompt])
            for name in dict.fromkeys(itertools.chain(*by_prompt))
        }
