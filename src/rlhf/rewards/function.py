"""Calls the user's own reward function, the way that the framework it was written for does."""

import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import Field, PositiveInt

from rlhf.errors import UserError, did_you_mean, user_code_error
from rlhf.reasoning import PART_NAMES
from rlhf.rewards.base import RewardContext
from rlhf.rewards.external.conventions import Call, OpenRlhf, Verl, VerlBatch, convention_of, ground_truth, is_required
from rlhf.rewards.external.guard import Guard, GuardedSettings
from rlhf.rewards.external.results import Batch, Failure, Outcome, Verdict, plain
from rlhf.types import Completion, Prompt, Response, Scores, StepInfo
from rlhf.user_code.event_loop import Job
from rlhf.user_code.loading import load_callable

log = logging.getLogger(__name__)

_NESTED_LOOP = re.compile("from a running event loop|while another loop is running")


class FunctionSettings(GuardedSettings):
    operational = GuardedSettings.operational | {"concurrency"}

    path: str
    kwargs: dict[str, Any] = Field(default_factory=dict)
    concurrency: PositiveInt = 1

    def build(self, name: str, context: RewardContext) -> "FunctionReward":
        return FunctionReward(name, self, context)


class FunctionReward:
    def __init__(self, name: str, settings: FunctionSettings, context: RewardContext) -> None:
        self._name = name
        self._kwargs = settings.kwargs
        self._function = load_callable(f"reward.{name}.path", settings.path)
        self._parameters = inspect.signature(self._function).parameters
        if "completion_ids" in self._parameters:
            context.require_token_limit(name)
        kinds = [parameter.kind for parameter in self._parameters.values()]
        self._takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self._by_position = [
            name
            for name, parameter in self._parameters.items()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and name not in (*self._kwargs, *PART_NAMES)
        ]
        self._most_positional = None if inspect.Parameter.VAR_POSITIONAL in kinds else len(self._by_position)
        self._is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        self._guard = Guard(name, settings.path, settings, settings.concurrency)
        self._answers_in_a_dict: bool | None = None
        self._needs_a_thread = False
        if not self._takes_any_keyword and (unknown := [key for key in self._kwargs if key not in self._parameters]):
            raise UserError(
                f"reward.{name}.kwargs.{unknown[0]}: {settings.path} has no such argument."
                f"{did_you_mean(unknown[0], self._parameters) or ' Remove the key.'}"
            )

    def check(self, prompts: Sequence[Prompt]) -> None:
        convention = convention_of(self._function, prompts[0].columns)
        example = convention([Response(prompts[0], Completion([], [], "eos"), "")], StepInfo(0, 1))
        placed = self._by_position[: len(example.positional())]
        offered = [*example.keywords(), *example.on_request(), *self._kwargs]
        for name, parameter in self._parameters.items():
            passed = name in placed or (name in offered and parameter.kind is not parameter.POSITIONAL_ONLY)
            if is_required(parameter) and not passed:
                given = "queries, prompts and labels" if placed else f"the keywords {', '.join(offered)}"
                raise UserError(
                    f"{self._guard.title} needs the argument {name!r}, but for {prompts[0].origin} it would be called "
                    f"with {given}.\nRename the argument, or give it in reward.{self._name}.kwargs.{name} or, under "
                    "TRL's signature, as a column of the data."
                )
        reads_truth = convention in (Verl, VerlBatch) and self._parameters.keys() & {"ground_truth", "ground_truths"}
        if reads_truth and all(ground_truth(prompt) is None for prompt in prompts):
            log.warning("%s gets None as the ground truth. Name its column in data.columns.label.", self._guard.title)

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        convention = convention_of(self._function, responses[0].prompt.columns)
        singly = convention is Verl or (convention is OpenRlhf and self._expects_one(responses[0], step_info))
        batches: list[Batch] = [[response] for response in responses] if singly else [responses]
        return self._score(
            batches, lambda batch: convention(batch, step_info), lambda call, returned: call.read(returned)
        )

    def _expects_one(self, response: Response, step_info: StepInfo) -> bool:
        """OpenRLHF's later versions pass one response and want a dict. The signature is the same, so a trial tells."""

        def note(call: Call, returned: Any) -> list[Outcome]:
            self._answers_in_a_dict = isinstance(returned, Mapping)
            return [Verdict(None)]

        if self._answers_in_a_dict is None:
            self._score([[response]], lambda batch: OpenRlhf(batch, step_info), note)
        return self._answers_in_a_dict is not False

    def _score(
        self, batches: Sequence[Batch], prepare: Callable[[Batch], Call], read: Callable[[Call, Any], list[Outcome]]
    ) -> Scores:
        def attempt(batch: Batch) -> list[Outcome]:
            call = prepare(batch)
            with _users_frames():
                returned = self._call_plain(call)
                # A plain decorator hides that a function is async.
                returned = _settled(self._guard.run(returned) if inspect.iscoroutine(returned) else returned)
            return read(call, returned)

        async def attempt_async(batch: Batch) -> list[Outcome]:
            call = prepare(batch)
            with _users_frames():
                returned = _settled(await self._start(call))
            return read(call, returned)

        return self._guard.gather(attempt_async, batches) if self._is_async else self._guard.call(attempt, batches)

    def _call_plain(self, call: Call) -> Any:
        """A function that starts an event loop can't do so in a notebook's cell, and gets a thread from then on."""
        if not self._needs_a_thread:
            try:
                return self._start(call)
            except RuntimeError as error:
                if not _NESTED_LOOP.search(str(error)):
                    raise
                self._needs_a_thread = True
        return Job(lambda: self._start(call)).start_thread().result()

    def _start(self, call: Call) -> Any:
        requested = {name: value for name, value in call.on_request().items() if name in self._parameters}
        keywords = requested | call.keywords() | self._kwargs
        if not self._takes_any_keyword:
            keywords = {name: value for name, value in keywords.items() if name in self._parameters}
        return self._function(*call.positional()[: self._most_positional], **keywords)

    def close(self) -> None:
        self._guard.close()


def _settled(returned: Any) -> Any:
    """Reading a generator runs the user's code too."""
    returned = plain(returned)
    is_sequence = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set)
    return list(returned) if is_sequence else returned


@contextmanager
def _users_frames() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise Failure(str(user_code_error("failed", error))) from error
