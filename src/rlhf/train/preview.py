"""The parts of a dry run's page: the data, some of its rows, the rewards' scores, the memory and the disk."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from rlhf.data.chat import decoded
from rlhf.memory.estimate import estimate
from rlhf.memory.hardware import GB, in_gigabytes
from rlhf.memory.plan import Plan
from rlhf.protocols import Rows
from rlhf.train.disk import Disk
from rlhf.types import Branch, Example, Prompt, Response, Scores

_PERCENTILES = {"least": 0, "50%": 50, "90%": 90, "99%": 99, "most": 100}
_CHARACTERS_SHOWN = 600  # of a stretch of text
_PARTS_FIRST = ("process", "weights", "gradients", "optimizer", "activations")


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()


def lengths(sets: Mapping[str, Rows]) -> Iterator[str]:
    yield "Data, with the rows' lengths in tokens"
    table = [["", "rows", "dropped", *_PERCENTILES]]
    for name, rows in sets.items():
        points = np.percentile(rows.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
        table.append([name, *(f"{int(count):,}" for count in (len(rows.lengths), rows.dropped, *points))])
    yield from _table(table)


def examples(rows: Sequence[Any], tokenizer: PreTrainedTokenizerBase | None) -> Iterator[str]:
    """`rows` are longest first. Only examples need the tokenizer."""
    yield "Rows of this run" + (", with the trained tokens in [[ ]]" if isinstance(rows[0], Example) else "")
    for place, title in {len(rows) // 2: "median", len(rows) - 1: "shortest", 0: "longest"}.items():
        if isinstance(row := rows[place], Example):
            assert tokenizer is not None
            yield f"  The {title}: {_shown(row.origin)}"
            for group in row.groups:
                yield f"    prompt    {_shown(decoded(tokenizer, group.prompt_ids, special_too=True))}"
                yield from (f"    reply     {_marked(branch, tokenizer)}" for branch in group.branches)
        else:
            prompt, completion = (row, None) if isinstance(row, Prompt) else row
            yield f"  The {title}: {_shown(prompt.origin)}"
            parts = {"prompt": prompt.text, "reply": completion, "label": prompt.label}
            yield from (f"    {name:<9} {_shown(str(part))}" for name, part in parts.items() if part is not None)


def _marked(branch: Branch, tokenizer: PreTrainedTokenizerBase) -> str:
    tokens = zip(branch.token_ids, branch.mask or itertools.repeat(True), strict=False)
    stretches = []
    for is_trained, stretch in itertools.groupby(tokens, lambda token: token[1]):
        text = _shown(decoded(tokenizer, [token_id for token_id, _ in stretch], special_too=True))
        stretches.append(f"[[{text}]]" if is_trained else text)
    return "".join(stretches) + (f"  labels {_shown(str(list(branch.labels)))}" if branch.labels else "")


def _shown(text: str) -> str:
    """On one line, and with nothing in it that a terminal would act on."""
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[: _CHARACTERS_SHOWN // 2]} ... {text[-_CHARACTERS_SHOWN // 2 :]}"
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def scores(names: Sequence[str], responses: Sequence[Response], found: Mapping[str, Scores]) -> Iterator[str]:
    yield f"Rewards, tried on {_shown(responses[0].prompt.origin)}"
    table = [["", *(f'"{_shown(response.text[:40])}"' for response in responses)]]
    for name in dict.fromkeys([*names, *found]):
        values = found[name].values if name in found else ["not called"] * len(responses)
        table.append([name, *(f"{value:g}" if isinstance(value, float) else str(value) for value in values)])
    yield from _table(table)


def memory(plan: Plan) -> Iterator[str]:
    needs, dtype = estimate(plan), str(plan.dtype).removeprefix("torch.")
    limit = f", which has {in_gigabytes(plan.capacity)}" if math.isfinite(plan.capacity) else ""
    yield f"Memory in GB for each process, computing in {dtype} on {plan.hardware.name}{limit}"
    phases = needs.phases.values()
    used = [name for parts in phases for name, size in parts.items() if size]
    names = dict.fromkeys([*(name for name in _PARTS_FIRST if name in used), *used])
    table = [[name, *(f"{parts[name] / GB:.2f}" if parts.get(name) else "" for parts in phases)] for name in names]
    totals = ["total", *(f"{sum(parts.values()) / GB:.2f}" for parts in phases)]
    yield from _table([["", *needs.phases], *table, totals])
    if plan.requirements is not None and not plan.hardware.is_cpu:
        yield f"  A node needs {in_gigabytes(needs.host)} GB of its own memory to load, offload and export."


def disk(disks: Sequence[Disk]) -> Iterator[str]:
    for each in disks:
        plan = each.plan
        free = f", where {in_gigabytes(each.free)} are free" if math.isfinite(each.free) else ""
        yield f"Disk in GB for {each.path}{free}"
        sizes = {
            "one checkpoint": plan.checkpoint,
            "exported model": plan.export,
            "checkpoints there already": sum(plan.existing),
            "free space needed, at least": plan.least,
            "free space needed, at most": plan.most,
        }
        yield from _table([[name, f"{size / GB:.2f}"] for name, size in sizes.items() if size or "needed" in name])
