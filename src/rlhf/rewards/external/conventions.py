"""How TRL, OpenRLHF and verl call a reward function, and which of them a signature was written for."""

import copy
import inspect
import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from transformers import TrainerState

from rlhf.reasoning import PART_NAMES
from rlhf.rewards.external import openrlhf
from rlhf.rewards.external.results import Batch, Failure, Outcome, Verdict, one_each, outcome
from rlhf.types import Prompt, Response, StepInfo

_TRL_KEYWORDS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
    *PART_NAMES,
)
_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


class Call(ABC):
    """One call of a function. Its arguments are copies, so that editing them changes neither data nor training."""

    def __init__(self, batch: Batch, step_info: StepInfo) -> None:
        self._batch = batch
        self._step_info = step_info

    def positional(self) -> list[Any]:
        return []

    def keywords(self) -> dict[str, Any]:
        return {}

    def on_request(self) -> dict[str, Any]:
        """The responses' reasoning and answers, which a function gets only by naming them, never in `**kwargs`."""
        rows = [response.split.by_name() for response in self._batch]
        return {name: [row[name] for row in rows] for name in rows[0]}

    @abstractmethod
    def read(self, returned: Any) -> list[Outcome]: ...


class Trl(Call):
    def __init__(self, batch: Batch, step_info: StepInfo) -> None:
        super().__init__(batch, step_info)
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def keywords(self) -> dict[str, Any]:
        prompts = [response.prompt for response in self._batch]
        keywords = {name: [copy.deepcopy(prompt.columns[name]) for prompt in prompts] for name in prompts[0].columns}
        if prompts[0].token_ids:  # not where responses arrive as text
            keywords["completion_ids"] = [list(response.completion.token_ids) for response in self._batch]
        return keywords | {
            "prompts": [copy.deepcopy(prompt.content) for prompt in prompts],
            "completions": [
                response.text if isinstance(response.prompt.content, str) else copy.deepcopy(response.turns)
                for response in self._batch
            ],
            "trainer_state": TrainerState(global_step=self._step_info.done, max_steps=self._step_info.total),
            "log_extra": lambda column, values: self._columns[column].extend(values),
            "log_metric": lambda name, value: self._metrics[name].append(float(value)),
        }

    def read(self, returned: Any) -> list[Outcome]:
        values = one_each(returned, "returned", self._batch)
        for name, column in self._columns.items():
            one_each(column, f"gave log_extra({name!r})", self._batch)
        metrics = {str(name): statistics.mean(logged) for name, logged in self._metrics.items()}
        outcomes = [outcome(value, response, {}) for value, response in zip(values, self._batch, strict=True)]
        return [
            replace(each, columns={str(name): column[row] for name, column in self._columns.items()}, metrics=metrics)
            if isinstance(each, Verdict)
            else each
            for row, each in enumerate(outcomes)
        ]


class OpenRlhf(Call):
    def positional(self) -> list[Any]:
        return list(openrlhf.request(self._batch).values())

    def read(self, returned: Any) -> list[Outcome]:
        reply = returned if isinstance(returned, Mapping) else {"rewards": returned}
        return openrlhf.read_reply(reply, self._batch, may_abstain=True, fix="Give one for each.")


class Verl(Call):
    def keywords(self) -> dict[str, Any]:
        (response,) = self._batch
        return _verl_keywords(response)

    def on_request(self) -> dict[str, Any]:
        return self._batch[0].split.by_name()

    def read(self, returned: Any) -> list[Outcome]:
        return [_verl_outcome(returned, self._batch[0])]


class VerlBatch(Call):
    def keywords(self) -> dict[str, Any]:
        rows = list(map(_verl_keywords, self._batch))
        return {f"{name}s": [row[name] for row in rows] for name in _VERL_KEYWORDS}

    def read(self, returned: Any) -> list[Outcome]:
        return list(map(_verl_outcome, one_each(returned, "returned", self._batch), self._batch))


def ground_truth(prompt: Prompt) -> Any:
    """Where verl's data keeps it, or else the label."""
    for holder in (prompt.columns.get("reward_model"), prompt.columns):
        if isinstance(holder, Mapping) and holder.get("ground_truth") is not None:
            return holder["ground_truth"]
    return prompt.label


def _verl_keywords(response: Response) -> dict[str, Any]:
    columns = response.prompt.columns
    values = (columns.get("data_source"), response.text, ground_truth(response.prompt), columns.get("extra_info") or {})
    return dict(zip(_VERL_KEYWORDS, copy.deepcopy(values), strict=True))


def _verl_outcome(returned: Any, response: Response) -> Outcome:
    if not isinstance(returned, Mapping):
        return outcome(returned, response, {})
    if "score" not in returned:
        return Failure(f"returned {returned!r:.120}, which has no 'score'.")
    return outcome(returned["score"], response, {name: value for name, value in returned.items() if name != "score"})


def convention_of(function: Callable[..., Any], columns: Collection[str]) -> type[Call]:
    """A parameter that is named after a column tells nothing, since TRL would pass that column."""
    parameters = inspect.signature(function).parameters
    if parameters.keys() & {"completions", "completion_ids"}:
        return Trl
    telling = [name for name in parameters if name not in columns and name not in _TRL_KEYWORDS]
    if "solution_str" in telling:
        return Verl
    if "solution_strs" in telling:
        return VerlBatch
    first = next(iter(parameters), None)
    if first in telling and first in ("queries", "query"):
        return OpenRlhf
    # OpenRLHF passes by position, so only the function's own name is sure to be the same in every file.
    unmet = any(is_required(parameters[name]) for name in telling)
    is_named_so = getattr(function, "__name__", None) == "reward_func"
    return OpenRlhf if is_named_so and unmet and first not in _TRL_KEYWORDS else Trl


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_KEYWORD,
        parameter.VAR_POSITIONAL,
    )
