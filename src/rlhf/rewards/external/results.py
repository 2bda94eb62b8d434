"""Reads what a reward function or server returned. Anything but a finite number for each response is a failure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhf.errors import UserError
from rlhf.types import Response

Batch = Sequence[Response]


class RewardFailure(UserError):
    """A reward has no score to give. The message continues a sentence that starts with its name: `returned NaN`."""

    stops_the_run = True  # unless the reward has a fallback


class RetryableFailure(RewardFailure):
    """A failure that another try may not have, such as a time-out or a lost connection."""


class ServerBusy(RetryableFailure):
    """A server is overloaded or limits our rate, and may have said how long to wait."""

    def __init__(self, message: str, wait_seconds: float) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


class BadRequest(RewardFailure):
    """A server refuses something that the request holds, with HTTP 400 or 422."""


@dataclass(frozen=True)
class ResponseScore:
    """One response's score. `columns` go to samples.jsonl, and the means of `metrics` to metrics.jsonl."""

    value: float | None
    columns: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)


Result = ResponseScore | RewardFailure


def to_python(value: Any) -> Any:
    """Converts a tensor or array to numbers and lists, and returns anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def expect_one_per_response(
    values: object, verb: str, batch: Batch, fix: str = "Give a list, one for each."
) -> list[Any]:
    """Returns `values` if it is a list as long as the batch. Otherwise the failure starts with `verb`."""
    if not isinstance(values, list) or len(values) != len(batch):
        found = f"{len(values)} values" if isinstance(values, list) else f"{values!r:.60}"
        raise RewardFailure(f"{verb} {found} for {len(batch)} completions. {fix}")
    return values


def read_score(value: Any, response: Response, details: Mapping[str, Any], allow_none: bool = True) -> Result:
    """Checks one response's score, and returns it or its failure. `details` become columns and, if numbers, metrics."""
    columns = {str(name): to_python(detail) for name, detail in details.items()}
    metrics = {name: number for name, detail in columns.items() if (number := finite_number(detail)) is not None}
    number = finite_number(value)
    if number is not None or (value is None and allow_none):
        return ResponseScore(number, columns, metrics)
    return RewardFailure(
        f"returned {'NaN' if repr(value) == 'nan' else repr(value)[:60]} for the completion "
        f"{response.text!r:.80} to {response.prompt.origin}.\n"
        f"Return a finite number{', or None where the reward does not apply' if allow_none else ''}."
    )


def finite_number(value: Any) -> float | None:
    """Returns the value as a float, or None if it is text, no number at all, NaN or infinite."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
