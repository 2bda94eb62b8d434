"""Picks the responses that a report shows, from samples.jsonl or outputs.jsonl.

Those files can take gigabytes, so only their two ends are read.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

from rlhf.redaction import redact

Record = Mapping[str, Any]  # a line of samples.jsonl or outputs.jsonl

# The most that is read from each end of a file.
_MAX_LINES = 512
_MAX_BYTES = 2**23

_BLOCK_BYTES = 2**18
_MAX_CHARACTERS = 6000
_MAX_IMAGES = 256
_RESULT_COLUMNS = ("completion", "reward", "finished", "turns")


@dataclass(frozen=True)
class Excerpt:
    """A few responses to compare, and the place in the run that they come from."""

    place: str
    records: dict[str, Record]  # by title, such as "Best" and "Worst"


def excerpts(folder: Path, is_training: bool) -> list[Excerpt]:
    """Returns one excerpt from the start of a run and, if it differs, one from the end."""
    if not (path := folder / ("samples.jsonl" if is_training else "outputs.jsonl")).is_file():
        return []
    with path.open("rb") as file:
        early = _pick_examples(_groups(file, is_training), is_training)
        late = _pick_examples((group[::-1] for group in _groups(_reversed_lines(file), is_training)), is_training)
    found = {"First rows": early, "Last rows": late if late != early else {}}
    return [
        Excerpt(f"Step {next(iter(lines.values())).get('step')}" if is_training else place, lines)
        for place, lines in found.items()
        if lines
    ]


def _prompt_of(line: Record) -> Any:
    """Returns a record's prompt, or else the data's own columns, which an output keeps under their own names."""
    return line.get("prompt") or {name: line[name] for name in line if name.split("/")[0] not in _RESULT_COLUMNS}


def image_paths(holder: Record) -> list[str]:
    """Returns the files of the images that a record, a turn or an image part names.

    An output keeps the data's own column, which may be `image`. Its paths are absolute if the run has read them.
    """
    named = holder.get("images") or holder.get("image")
    paths = [each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str) and each]
    return [path for path in paths[:_MAX_IMAGES] if Path(path).is_absolute()]


def display_texts(line: Record) -> dict[str, str]:
    """Returns the prompt, completion, label and extracted answer of a record, as far as it has them."""
    is_sample = "completion_ids" in line
    found = {
        "prompt": line.get("prompt") if is_sample else _prompt_of(line),
        "completion": line.get("turns") or line.get("completion"),
        "label": line.get("label", line.get("labels")),
    }
    shown = {name: _display_text(value) for name, value in found.items() if value is not None}
    if (answer := "answer" if is_sample else "reward/answer") in line:
        shown["answer"] = "(none found)" if line[answer] is None else _display_text(line[answer])
    return shown


def _display_text(value: Any) -> str:
    """Turns a value or a conversation into text without secrets. A long text loses its middle."""
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        value = "\n\n".join(map(_display_turn, value))
    text = redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    if (over := len(text) - _MAX_CHARACTERS) <= 0:
        return text
    return f"{text[: _MAX_CHARACTERS // 2]}\n[{over} characters left out]\n{text[-_MAX_CHARACTERS // 2 :]}"


def _display_turn(turn: Record) -> str:
    return f"{turn['role']}: " + "\n".join(
        _display_text(turn[part]) for part in ("content", "tool_calls") if turn.get(part)
    )


def _reversed_lines(file: BinaryIO) -> Iterator[bytes]:
    """Yields a file's lines from the last to the first, and reads no further back than it has to."""
    end, rest = file.seek(0, os.SEEK_END), b""
    while end:
        start = file.seek(max(0, end - _BLOCK_BYTES - len(rest)))
        rest, *whole = (file.read(end - start) + rest).split(b"\n")
        yield from reversed(whole)
        end = start
    yield rest


def _groups(lines: Iterable[bytes], is_training: bool) -> Iterator[list[Record]]:
    """Parses the first of these lines, and groups the neighbours that answer the same prompt."""

    def records() -> Iterator[Record]:
        size = 0
        for line in islice(lines, _MAX_LINES):
            with suppress(ValueError):  # a live run's last line may be half written
                if isinstance(record := json.loads(line), dict):
                    yield record
            if (size := size + len(line)) > _MAX_BYTES:
                return

    def key(line: Record) -> tuple[Any, Any]:
        return (line.get("step"), line.get("group")) if is_training else (_prompt_of(line), image_paths(line))

    return (list(group) for _, group in groupby(records(), key))


def _pick_examples(groups: Iterable[list[Record]], is_training: bool) -> dict[str, Record]:
    """Returns the best and worst response of the first group whose rewards differ.

    If every prompt has one response, those of a step are compared. Without differing rewards, it returns the first
    preference pair or the first response.
    """
    seen = []
    for group in groups:
        if extremes := _best_and_worst(group):
            return extremes
        seen.append(group)
    if not seen:
        return {}
    first = seen[0][0]
    alike = [line for group in seen for line in group if not is_training or line.get("step") == first.get("step")]
    if max(map(len, seen)) == 1 and (extremes := _best_and_worst(alike)):
        return extremes
    if is_training and len(seen[0]) == 2 and not first.keys() & {"reward", "labels"}:
        return dict(zip(("Chosen", "Rejected"), seen[0], strict=True))
    return {f"One of {len(seen[0])} with equal rewards" if "reward" in first and seen[0][1:] else "Response": first}


def _best_and_worst(lines: list[Record]) -> dict[str, Record]:
    """Returns the responses with the highest and the lowest reward, or nothing if all rewards are equal."""
    scored = [line for line in lines if isinstance(line.get("reward"), int | float)]
    if len({line["reward"] for line in scored}) < 2:
        return {}
    return {name: pick(scored, key=lambda line: line["reward"]) for name, pick in (("Best", max), ("Worst", min))}
