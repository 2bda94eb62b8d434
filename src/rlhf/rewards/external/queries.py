"""The server's side of OpenRLHF's protocol: from a request to responses, and from their scores to a reply."""

import logging
import math
import re
from typing import Any, Self

from pydantic import BaseModel, model_validator

from rlhf.types import Completion, Prompt, Response, Scores

log = logging.getLogger(__name__)

# A request names no tokenizer, so the tokens that end and pad a response are known by their shapes.
_LAST_SPECIAL_TOKEN = re.compile(
    r"(?:<[|\uff5c][^<>\s]+[|\uff5c]>|</s>|<(?:eos|pad|unk|end_of_turn)>|\[PAD\])\s{0,4}\Z"
)
_LONGEST_SPECIAL_TOKEN = 64
_LABEL_COLUMNS = ("label", "answer", "solution")


class RewardRequest(BaseModel):
    query: list[str]
    prompts: list[str] | None = None
    labels: list[Any] | None = None

    @model_validator(mode="after")
    def _lists_match(self) -> Self:
        for name, values in (("prompts", self.prompts), ("labels", self.labels)):
            if values is not None and len(values) != len(self.query):
                raise ValueError(f"{name} has {len(values)} items and query has {len(self.query)}")
        return self

    def responses(self) -> list[Response]:
        blanks = [""] * len(self.query)
        rows = zip(self.query, self.prompts or blanks, self.labels or blanks, strict=True)
        return [_response(f"query[{index}]", *row) for index, row in enumerate(rows)]


def _response(origin: str, query: str, prompt: str, label: Any) -> Response:
    label = None if label == "" else label
    text = _after(prompt, query)
    if text is None:
        log.warning("%s doesn't hold its prompt, so all of it is scored as the response.", origin)
        text = query
    end = len(text)
    while token := _LAST_SPECIAL_TOKEN.search(text, max(0, end - _LONGEST_SPECIAL_TOKEN), end):
        end = token.start()
    return Response(
        Prompt(origin, prompt, prompt, [], label, {"prompt": prompt} | dict.fromkeys(_LABEL_COLUMNS, label)),
        Completion([], [], "eos" if end < len(text) else "length"),
        text[:end],
        lambda _: query,
    )


def _after(prompt: str, query: str) -> str | None:
    """Padding or a BOS may come before the prompt, and decoding may have changed its spaces."""
    if (start := query.find(prompt)) >= 0:
        return query[start + len(prompt) :]
    wanted = "".join(prompt.split())
    places = [place for place, character in enumerate(query) if not character.isspace()]
    start = "".join(query.split()).find(wanted)
    return query[places[start + len(wanted) - 1] + 1 :] if wanted and start >= 0 else None


def reply(scores: Scores) -> dict[str, Any]:
    """Clients average `extra_logs`, so it holds only columns of numbers."""
    columns = {
        name.removeprefix("reward/"): list(map(bool, column)) if name.endswith("/fallback") else column
        for name, column in scores.columns.items()
        if name.startswith("reward/")
    }
    # Also where none was taken, so that a client's mean is over all requests.
    unused = [name.removeprefix("reward/").removesuffix("s") for name in scores.metrics if name.endswith("/fallbacks")]
    logs = {
        name: list(map(float, column))
        for name, column in (dict.fromkeys(unused, [0] * len(scores.values)) | columns).items()
        if all(isinstance(value, int | float) and math.isfinite(value) for value in column)
    }
    return {"rewards": scores.values, "extra_logs": logs}
