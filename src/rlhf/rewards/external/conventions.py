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

from rlhf.images.image import with_placeholders
from rlhf.reasoning import PART_NAMES
from rlhf.rewards.external import openrlhf
from rlhf.rewards.external.results import (
    Batch,
    ResponseScore,
    Result,
    RewardFailure,
    expect_one_per_response,
    read_score,
)
from rlhf.types import Prompt, Response, StepInfo

_TRL_KEYWORDS = (
    *("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "images"),
    *PART_NAMES,
)
_VERL_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


class RewardCall(ABC):
    """The arguments of one call of a reward function, and how to read what it returns.

    The arguments are copies, so that a function which edits them changes neither the data nor the training.
    """

    def __init__(self, batch: Batch, step_info: StepInfo) -> None:
        self._batch = batch
        self._step_info = step_info

    def positional(self) -> list[Any]:
        return []

    def keywords(self) -> dict[str, Any]:
        return {}

    def optional_keywords(self) -> dict[str, Any]:
        """Returns the reasoning and answers, which a function gets only by naming them, never in `**kwargs`."""
        rows = [response.split.by_name() for response in self._batch]
        return {name: [row[name] for row in rows] for name in rows[0]}

    def for_each(self, value_of: Callable[[Response], Any]) -> Any:
        """Returns a value for each response, in the form in which this convention passes those."""
        return list(map(value_of, self._batch))

    @abstractmethod
    def read(self, returned: Any) -> list[Result]:
        """Returns each response's score or failure, from what the function returned."""


class TrlCall(RewardCall):
    """TRL's convention: keywords that hold a list each, among them the data's columns, and a list of scores back."""

    def __init__(self, batch: Batch, step_info: StepInfo) -> None:
        super().__init__(batch, step_info)
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def keywords(self) -> dict[str, Any]:
        prompts = [response.prompt for response in self._batch]
        keywords = {name: [copy.deepcopy(prompt.columns[name]) for prompt in prompts] for name in prompts[0].columns}
        if prompts[0].token_ids:  # not where responses arrive as text
            keywords["completion_ids"] = self.for_each(
                lambda response: with_placeholders(response.completion.token_ids.tolist(), response.images)
            )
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

    def read(self, returned: Any) -> list[Result]:
        values = expect_one_per_response(returned, "returned", self._batch)
        for name, column in self._columns.items():
            expect_one_per_response(column, f"gave log_extra({name!r})", self._batch)
        metrics = {str(name): statistics.mean(logged) for name, logged in self._metrics.items()}
        results = [read_score(value, response, {}) for value, response in zip(values, self._batch, strict=True)]
        return [
            replace(each, columns={str(name): column[row] for name, column in self._columns.items()}, metrics=metrics)
            if isinstance(each, ResponseScore)
            else each
            for row, each in enumerate(results)
        ]


class OpenRlhfCall(RewardCall):
    """OpenRLHF's convention: queries, prompts and labels by position, and a list of scores or a dict back."""

    def positional(self) -> list[Any]:
        return list(openrlhf.make_request(self._batch).values())

    def read(self, returned: Any) -> list[Result]:
        reply = returned if isinstance(returned, Mapping) else {"rewards": returned}
        return openrlhf.read_reply(reply, self._batch, allow_none=True, fix="Give one for each.")


class VerlCall(RewardCall):
    """verl's convention: keywords for a single response, and a score or a dict with `score` back."""

    def keywords(self) -> dict[str, Any]:
        (response,) = self._batch
        return _verl_keywords(response)

    def optional_keywords(self) -> dict[str, Any]:
        return self._batch[0].split.by_name()

    def for_each(self, value_of: Callable[[Response], Any]) -> Any:
        return value_of(self._batch[0])

    def read(self, returned: Any) -> list[Result]:
        return [_read_verl_score(returned, self._batch[0])]


class VerlBatchCall(RewardCall):
    """The convention of verl's batch manager, in which verl's keywords are plural and hold lists."""

    def keywords(self) -> dict[str, Any]:
        rows = list(map(_verl_keywords, self._batch))
        return {f"{name}s": [row[name] for row in rows] for name in _VERL_KEYWORDS}

    def read(self, returned: Any) -> list[Result]:
        return list(map(_read_verl_score, expect_one_per_response(returned, "returned", self._batch), self._batch))


def ground_truth(prompt: Prompt) -> Any:
    """Returns the ground truth from the columns in which verl's data keeps it, or else the label."""
    for holder in (prompt.columns.get("reward_model"), prompt.columns):
        if isinstance(holder, Mapping) and holder.get("ground_truth") is not None:
            return holder["ground_truth"]
    return prompt.label


def _verl_keywords(response: Response) -> dict[str, Any]:
    columns = response.prompt.columns
    values = (columns.get("data_source"), response.text, ground_truth(response.prompt), columns.get("extra_info") or {})
    return dict(zip(_VERL_KEYWORDS, copy.deepcopy(values), strict=True))


def _read_verl_score(returned: Any, response: Response) -> Result:
    if not isinstance(returned, Mapping):
        return read_score(returned, response, {})
    if "score" not in returned:
        return RewardFailure(f"returned {returned!r:.120}, which has no 'score'.")
    return read_score(returned["score"], response, {name: value for name, value in returned.items() if name != "score"})


def detect_convention(function: Callable[..., Any], columns: Collection[str]) -> type[RewardCall]:
    """Returns the convention that a function was written for, judging by the names of its parameters.

    A parameter that is named after a column tells nothing, since TRL would pass that column.
    """
    parameters = inspect.signature(function).parameters
    if parameters.keys() & {"completions", "completion_ids"}:
        return TrlCall
    distinctive = [name for name in parameters if name not in columns and name not in _TRL_KEYWORDS]
    if "solution_str" in distinctive:
        return VerlCall
    if "solution_strs" in distinctive:
        return VerlBatchCall
    first = next(iter(parameters), None)
    if first in distinctive and first in ("queries", "query"):
        return OpenRlhfCall
    # OpenRLHF passes by position, so only the function's own name is sure to be the same in every file.
    needs_other_arguments = any(is_required(parameters[name]) for name in distinctive)
    has_openrlhf_name = getattr(function, "__name__", None) == "reward_func"
    return OpenRlhfCall if has_openrlhf_name and needs_other_arguments and first not in _TRL_KEYWORDS else TrlCall


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_KEYWORD,
        parameter.VAR_POSITIONAL,
    )
