"""Calls the user's own reward function, the way TRL does."""

import asyncio
import copy
import inspect
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import TrainerState

from rlhf.errors import UserError, user_code_error
from rlhf.rewards.base import RewardSettings
from rlhf.rewards.user_code import load_callable
from rlhf.types import Clock, Prompt, Response, Scores

_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


class FunctionSettings(RewardSettings):
    path: str

    def build(self, name: str) -> "FunctionReward":
        return FunctionReward(name, self.path)


class FunctionReward:
    def __init__(self, name: str, path: str) -> None:
        self._name = name
        self._title = f"reward.{name} ({path})"
        self._function = load_callable(f"reward.{name}.path", path)
        self._parameters = inspect.signature(self._function).parameters
        # One loop for the whole run: a client that the function keeps is tied to the loop it first ran on.
        self._runner = asyncio.Runner()

    def check(self, prompts: Sequence[Prompt]) -> None:
        offered = [*_ALWAYS_PASSED, *prompts[0].columns]
        for name, parameter in self._parameters.items():
            variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            passed = name in offered and parameter.kind is not parameter.POSITIONAL_ONLY
            if not (variadic or passed or parameter.default is not parameter.empty):
                raise UserError(
                    f"{self._title} needs the argument {name!r}, but for {prompts[0].origin} it would be called with "
                    f"the keywords {', '.join(offered)}.\nRename the argument, or add that column to the data."
                )

    def score(self, responses: Sequence[Response], clock: Clock) -> Scores:
        columns: dict[str, list[Any]] = defaultdict(list)
        metrics: dict[str, list[float]] = defaultdict(list)
        prefix = f"reward/{self._name}/"
        arguments = _arguments(responses) | {
            "trainer_state": TrainerState(global_step=clock.done, max_steps=clock.total),
            "log_extra": lambda column, values: columns[f"{prefix}{column}"].extend(values),
            "log_metric": lambda name, value: metrics[f"{prefix}{name}"].append(float(value)),
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        try:
            returned = self._function(**arguments)
            if inspect.iscoroutine(returned):
                returned = self._runner.run(returned)
            if isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set):
                returned = returned.tolist() if hasattr(returned, "tolist") else list(returned)
        except (Exception, SystemExit) as error:
            raise user_code_error(f"{self._title} failed", error) from error
        self._expect_one_each(returned, "returned", responses)
        for column, extras in columns.items():
            self._expect_one_each(extras, f"gave log_extra({column.removeprefix(prefix)!r})", responses)
        values = [self._number(value, response) for value, response in zip(returned, responses, strict=True)]
        return Scores(values, dict(columns), {name: statistics.mean(logged) for name, logged in metrics.items()})

    def _expect_one_each(self, values: object, verb: str, responses: Sequence[Response]) -> None:
        if not isinstance(values, list) or len(values) != len(responses):
            found = f"{len(values)} values" if isinstance(values, list) else f"{values!r:.60}"
            raise UserError(
                f"{self._title} {verb} {found} for {len(responses)} completions. Give a list, one for each."
            )

    def _number(self, value: Any, response: Response) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            raise UserError(
                f"{self._title} returned {'NaN' if repr(value) == 'nan' else repr(value)[:60]} for the completion "
                f"{response.text!r:.80} to {response.prompt.origin}.\n"
                "Return a finite number, or None where the reward doesn't apply."
            )
        return number

    def close(self) -> None:
        self._runner.close()


def _arguments(responses: Sequence[Response]) -> dict[str, Any]:
    """Copies, so that a function that edits its arguments changes neither the data nor what is trained on."""
    prompts = [response.prompt for response in responses]
    return {name: [copy.deepcopy(prompt.columns[name]) for prompt in prompts] for name in prompts[0].columns} | {
        "prompts": [copy.deepcopy(prompt.content) for prompt in prompts],
        "completions": [
            response.text
            if isinstance(response.prompt.content, str)
            else [{"role": "assistant", "content": response.text}]
            for response in responses
        ],
        "completion_ids": [list(response.completion.token_ids) for response in responses],
    }
