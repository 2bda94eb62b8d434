"""What OpenRLHF's reward functions and servers are given, and what they answer."""

import copy
from collections.abc import Mapping
from typing import Any

from rlhf.rewards.external.results import Batch, Failure, Outcome, one_each, outcome, plain


def request(batch: Batch) -> dict[str, list[Any]]:
    """In the order of a function's arguments."""
    return {
        "query": [response.transcript for response in batch],
        "prompts": [response.prompt.text for response in batch],
        "labels": ["" if response.prompt.label is None else copy.deepcopy(response.prompt.label) for response in batch],
    }


def read_reply(reply: Mapping[str, Any], batch: Batch, may_abstain: bool, fix: str) -> list[Outcome]:
    """`fix` is the advice for a wrong count."""
    if "rewards" not in reply:
        raise Failure(f"returned {reply!r:.120}, which has no 'rewards'.")
    rewards = plain(reply["rewards"])
    if len(batch) == 1 and not isinstance(rewards, list):
        rewards = [rewards]
    logs = reply.get("extra_logs") or {}
    if not isinstance(logs, Mapping):
        raise Failure(f"returned {logs!r:.60} as 'extra_logs'. Give a mapping of names to values.")
    if reply.get("scores") is not None:
        logs = {**logs, "scores": reply["scores"]}
    columns = {name: _spread(plain(values), len(batch)) for name, values in logs.items()}
    return [
        outcome(_unwrapped(value), response, {name: values[row] for name, values in columns.items()}, may_abstain)
        for row, (value, response) in enumerate(zip(one_each(rewards, "returned", batch, fix), batch, strict=True))
    ]


def _spread(values: Any, count: int) -> list[Any]:
    """A log holds a value for each response, or one for them all."""
    if isinstance(values, list) and len(values) == count:
        return list(map(_unwrapped, values))
    return [_unwrapped(values)] * count


def _unwrapped(value: Any) -> Any:
    """A head with one output gives a column, not a vector."""
    value = plain(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value
