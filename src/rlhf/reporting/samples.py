"""Picks responses to show from the two ends of a run's samples or outputs, whose middle is never read."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

from rlhf.redaction import presentable

Line = Mapping[str, Any]

_MOST_LINES = 512
_MOST_BYTES = 2**23
_BLOCK = 2**18
_MOST_CHARACTERS = 6000
_RESULTS = ("completion", "reward", "finished", "turns")


@dataclass(frozen=True)
class Excerpt:
    place: str
    lines: dict[str, Line]  # by what each is an example of


def excerpts(folder: Path, is_training: bool) -> list[Excerpt]:
    if not (path := folder / ("samples.jsonl" if is_training else "outputs.jsonl")).is_file():
        return []
    with path.open("rb") as file:
        early = _chosen(_groups(file, is_training), is_training)
        late = _chosen((group[::-1] for group in _groups(_backwards(file), is_training)), is_training)
    found = {"First rows": early, "Last rows": late if late != early else {}}
    return [
        Excerpt(f"Step {next(iter(lines.values())).get('step')}" if is_training else place, lines)
        for place, lines in found.items()
        if lines
    ]


def _prompt_of(line: Line) -> Any:
    """An output has the data's own columns, whatever those are called."""
    return line.get("prompt") or {name: line[name] for name in line if name.split("/")[0] not in _RESULTS}


def texts(line: Line) -> dict[str, str]:
    """Of a sample or an output: the prompt, the completion, and the label and extracted answer where there are any."""
    is_sample = "completion_ids" in line
    found = {
        "prompt": line.get("prompt") if is_sample else _prompt_of(line),
        "completion": line.get("turns") or line.get("completion"),
        "label": line.get("label", line.get("labels")),
    }
    shown = {name: _text(value) for name, value in found.items() if value is not None}
    if (answer := "answer" if is_sample else "reward/answer") in line:
        shown["answer"] = "(none found)" if line[answer] is None else _text(line[answer])
    return shown


def _text(value: Any) -> str:
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        value = "\n\n".join(map(_turn, value))
    text = presentable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    if (over := len(text) - _MOST_CHARACTERS) <= 0:
        return text
    return f"{text[: _MOST_CHARACTERS // 2]}\n[{over} characters left out]\n{text[-_MOST_CHARACTERS // 2 :]}"


def _turn(turn: Line) -> str:
    return f"{turn['role']}: " + "\n".join(_text(turn[part]) for part in ("content", "tool_calls") if turn.get(part))


def _backwards(file: BinaryIO) -> Iterator[bytes]:
    end, rest = file.seek(0, os.SEEK_END), b""
    while end:
        start = file.seek(max(0, end - _BLOCK - len(rest)))
        rest, *whole = (file.read(end - start) + rest).split(b"\n")
        yield from reversed(whole)
        end = start
    yield rest


def _groups(lines: Iterable[bytes], is_training: bool) -> Iterator[list[Line]]:
    def records() -> Iterator[Line]:
        size = 0
        for line in islice(lines, _MOST_LINES):
            with suppress(ValueError):  # a live run's last line may be half written
                if isinstance(record := json.loads(line), dict):
                    yield record
            if (size := size + len(line)) > _MOST_BYTES:
                return

    key = (lambda line: (line.get("step"), line.get("group"))) if is_training else _prompt_of
    return (list(group) for _, group in groupby(records(), key))


def _chosen(groups: Iterable[list[Line]], is_training: bool) -> dict[str, Line]:
    """The nearest group whose rewards differ. If every prompt has one response, those of a step are compared."""
    seen = []
    for group in groups:
        if extremes := _extremes(group):
            return extremes
        seen.append(group)
    if not seen:
        return {}
    first = seen[0][0]
    alike = [line for group in seen for line in group if not is_training or line.get("step") == first.get("step")]
    if max(map(len, seen)) == 1 and (extremes := _extremes(alike)):
        return extremes
    if is_training and len(seen[0]) == 2 and not first.keys() & {"reward", "labels"}:
        return dict(zip(("Chosen", "Rejected"), seen[0], strict=True))
    return {f"One of {len(seen[0])} with equal rewards" if "reward" in first and seen[0][1:] else "Response": first}


def _extremes(lines: list[Line]) -> dict[str, Line]:
    scored = [line for line in lines if isinstance(line.get("reward"), int | float)]
    if len({line["reward"] for line in scored}) < 2:
        return {}
    return {name: pick(scored, key=lambda line: line["reward"]) for name, pick in (("Best", max), ("Worst", min))}
