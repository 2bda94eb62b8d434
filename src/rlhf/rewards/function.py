"""`reward=function`: calls the user's own function, the way that the framework it was written for does."""

import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic import Field, PositiveInt

from rlhf.errors import UserError, did_you_mean, user_code_error
from rlhf.reasoning import PART_NAMES
from rlhf.rewards.base import BaseReward, RewardContext
from rlhf.rewards.external.caller import ExternalRewardSettings, RewardCaller
from rlhf.rewards.external.conventions import (
    OpenRlhfCall,
    RewardCall,
    TrlCall,
    VerlBatchCall,
    VerlCall,
    detect_convention,
    ground_truth,
    is_required,
)
from rlhf.rewards.external.pictures import PICTURE_NAMES, LazyList, Pictures
from rlhf.rewards.external.results import Batch, ResponseScore, Result, RewardFailure, to_python
from rlhf.types import Completion, Prompt, Response, Scores, StepInfo
from rlhf.user_code.event_loop import ThreadCall
from rlhf.user_code.loading import load_callable

log = logging.getLogger(__name__)

_NESTED_LOOP = re.compile("from a running event loop|while another loop is running")


class FunctionSettings(ExternalRewardSettings):
    """The keys of `reward=function`."""

    operational = ExternalRewardSettings.operational | {"concurrency"}

    path: str
    kwargs: dict[str, Any] = Field(default_factory=dict)
    concurrency: PositiveInt = 1

    def build(self, name: str, context: RewardContext) -> "FunctionReward":
        return FunctionReward(name, self, context)


class FunctionReward(BaseReward):
    """A user's reward function, plain or async, with a signature of TRL, OpenRLHF or verl."""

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
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and name not in (*self._kwargs, *PART_NAMES, "images")
        ]
        self._max_positional = None if inspect.Parameter.VAR_POSITIONAL in kinds else len(self._by_position)
        self._is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        self._caller = RewardCaller(name, settings.path, settings, settings.concurrency)
        self._returns_dict: bool | None = None
        self._needs_thread = False
        self._has_images = context.sees_images
        if not self._takes_any_keyword and (unknown := [key for key in self._kwargs if key not in self._parameters]):
            raise UserError(
                f"reward.{name}.kwargs.{unknown[0]}: {settings.path} has no such argument."
                f"{did_you_mean(unknown[0], self._parameters) or ' Remove the key.'}"
            )

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses a function that requires an argument which it wouldn't be given for this data."""
        convention = detect_convention(self._function, prompts[0].columns)
        example = convention([Response(prompts[0], Completion([], [], "eos"), "")], StepInfo(0, 1))
        positional = self._by_position[: len(example.positional())]
        offered = [*example.keywords(), *example.optional_keywords(), "images", *self._kwargs]
        for name, parameter in self._parameters.items():
            passed = name in positional or (name in offered and parameter.kind is not parameter.POSITIONAL_ONLY)
            if is_required(parameter) and not passed:
                arguments = "queries, prompts and labels" if positional else f"the keywords {', '.join(offered)}"
                raise UserError(
                    f"{self._caller.title} needs the argument {name!r}, but for {prompts[0].origin} it would be called "
                    f"with {arguments}.\nRename the argument, or give it in reward.{self._name}.kwargs.{name} or, "
                    "under TRL's signature, as a column of the data."
                )
        is_verl = convention in (VerlCall, VerlBatchCall)
        reads_truth = is_verl and self._parameters.keys() & {"ground_truth", "ground_truths"}
        if reads_truth and all(ground_truth(prompt) is None for prompt in prompts):
            log.warning("%s gets None as the ground truth. Name its column in data.columns.label.", self._caller.title)

    def score(self, responses: Sequence[Response], step_info: StepInfo) -> Scores:
        convention = detect_convention(self._function, responses[0].prompt.columns)
        one_at_a_time = convention is VerlCall or (
            convention is OpenRlhfCall and self._takes_one_response(responses[0], step_info)
        )
        batches: list[Batch] = [[response] for response in responses] if one_at_a_time else [responses]
        return self._score(
            batches, lambda batch: convention(batch, step_info), lambda call, returned: call.read(returned)
        )

    def _takes_one_response(self, response: Response, step_info: StepInfo) -> bool:
        """Returns whether a function for OpenRLHF expects one response a call.

        OpenRLHF's later versions pass one response and want a dict, and earlier ones pass a batch. The signature is the
        same, so one trial call decides.
        """

        def note(call: RewardCall, returned: Any) -> list[Result]:
            self._returns_dict = isinstance(returned, Mapping)
            return [ResponseScore(None)]

        if self._returns_dict is None:
            self._score([[response]], lambda batch: OpenRlhfCall(batch, step_info), note)
        return self._returns_dict is not False

    def _score(
        self,
        batches: Sequence[Batch],
        prepare: Callable[[Batch], RewardCall],
        read: Callable[[RewardCall, Any], list[Result]],
    ) -> Scores:
        """Calls the function once for each batch. `prepare` makes the arguments, and `read` reads the result."""
        pictures = Pictures()

        def attempt(batch: Batch) -> list[Result]:
            invoke = self._bound(call := prepare(batch), batch, pictures)
            with _as_reward_failure():
                returned = self._invoke_sync(invoke)
                # A plain decorator hides that a function is async.
                returned = _materialize(self._caller.run(returned) if inspect.iscoroutine(returned) else returned)
            return read(call, returned)

        async def attempt_async(batch: Batch) -> list[Result]:
            invoke = self._bound(call := prepare(batch), batch, pictures)
            with _as_reward_failure():
                returned = _materialize(await invoke())
            return read(call, returned)

        return (
            self._caller.score_concurrently(attempt_async, batches)
            if self._is_async
            else self._caller.score_serially(attempt, batches)
        )

    def _invoke_sync(self, invoke: Callable[[], Any]) -> Any:
        """Calls a plain function. One that fails to start an event loop, as in a notebook, moves to a thread."""
        if not self._needs_thread:
            try:
                return invoke()
            except RuntimeError as error:
                if not _NESTED_LOOP.search(str(error)):
                    raise
                self._needs_thread = True
        return ThreadCall(invoke).start_thread().result()

    def _bound(self, call: RewardCall, batch: Batch, pictures: Pictures) -> Callable[[], Any]:
        """Returns what calls the function with those of the arguments that it accepts.

        Its images are decoded already, so that a fault in one is never taken for the function's and given a fallback.
        """
        shown = self._picture_keywords(call, batch, pictures)

        def invoke() -> Any:
            requested = {name: value for name, value in call.optional_keywords().items() if name in self._parameters}
            keywords = requested | call.keywords() | shown | self._kwargs
            if not self._takes_any_keyword:
                keywords = {name: value for name, value in keywords.items() if name in self._parameters}
            return self._function(*call.positional()[: self._max_positional], **keywords)

        return invoke

    def _picture_keywords(self, call: RewardCall, batch: Batch, pictures: Pictures) -> dict[str, Any]:
        """Returns the arguments that hold pictures. In a run without images, a column or a default stays as it is."""
        columns, keywords = batch[0].prompt.columns if isinstance(call, TrlCall) else {}, {}
        for name in PICTURE_NAMES:
            decode = partial(call.for_each, partial(pictures.named, name))
            if name in columns and self._has_images:
                keywords[name] = decode() if name in self._parameters else LazyList(decode)
            elif name == "images" and name in self._parameters and name not in columns:
                has_any = self._has_images or any(response.images for response in batch)
                keywords |= {name: decode()} if has_any or is_required(self._parameters[name]) else {}
        return keywords

    def close(self) -> None:
        self._caller.close()


def _materialize(returned: Any) -> Any:
    """Turns a returned tensor or iterator into a list now, since reading a generator runs the user's code too."""
    returned = to_python(returned)
    is_sequence = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set)
    return list(returned) if is_sequence else returned


@contextmanager
def _as_reward_failure() -> Iterator[None]:
    """Turns an exception from the user's code into a `RewardFailure` that holds their part of the traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise RewardFailure(str(user_code_error("failed", error))) from error
