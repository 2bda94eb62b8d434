"""Reads what a function or a server answered. Anything but a finite number for each response is a failure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlhf.errors import UserError
from rlhf.types import Response

Batch = Sequence[Response]


class Failure(UserError):
    """A reward has no score to give. The message goes on from the reward's name: "returned NaN"."""

    stops_the_run = True  # if the reward has no fallback


class PassingFailure(Failure):
    """Another try may succeed."""


class Busy(PassingFailure):
    """A server is overloaded or limits our rate, and may have said how long to wait."""

    def __init__(self, message: str, wait_seconds: float) -> None:
        super().__init__(message)
        self.wait_seconds = wait_seconds


class BadRequest(Failure):
    """A server refuses something that the request holds."""


@dataclass(frozen=True)
class Verdict:
    """One response's score, with what goes to samples.jsonl and, as a mean, to metrics.jsonl."""

    value: float | None
    columns: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)


Outcome = Verdict | Failure


def plain(value: Any) -> Any:
    """Tensors and arrays as numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def one_each(values: object, verb: str, batch: Batch, fix: str = "Give a list, one for each.") -> list[Any]:
    if not isinstance(values, list) or len(values) != len(batch):
        found = f"{len(values)} values" if isinstance(values, list) else f"{values!r:.60}"
        raise Failure(f"{verb} {found} for {len(batch)} completions. {fix}")
    return values


def outcome(value: Any, response: Response, details: Mapping[str, Any], may_abstain: bool = True) -> Outcome:
    """Details that are numbers are metrics too."""
    columns = {str(name): plain(detail) for name, detail in details.items()}
    metrics = {name: number for name, detail in columns.items() if (number := finite_number(detail)) is not None}
    number = finite_number(value)
    if number is not None or (value is None and may_abstain):
        return Verdict(number, columns, metrics)
    return Failure(
        f"returned {'NaN' if repr(value) == 'nan' else repr(value)[:60]} for the completion "
        f"{response.text!r:.80} to {response.prompt.origin}.\n"
        f"Return a finite number{', or None where the reward does not apply' if may_abstain else ''}."
    )


def finite_number(value: Any) -> float | None:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
