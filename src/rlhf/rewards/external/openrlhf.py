"""Both sides of OpenRLHF's reward protocol.

A run uses `make_request` and `read_reply`, for a server or a function in OpenRLHF's style. `rlhf.serve` uses
`RewardRequest` and `make_reply`.
"""

import copy
import logging
import math
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, model_validator

from rlhf.errors import UserError
from rlhf.images.image import Image
from rlhf.images.sources import read_inline
from rlhf.rewards.external.results import Batch, Result, RewardFailure, expect_one_per_response, read_score, to_python
from rlhf.types import Completion, Prompt, Response, Scores

log = logging.getLogger(__name__)

# A request names no tokenizer, so the tokens that end and pad a response are known by their shapes.
_LAST_SPECIAL_TOKEN = re.compile(
    r"(?:<[|\uff5c][^<>\s]+[|\uff5c]>|</s>|<(?:eos|pad|unk|end_of_turn)>|\[PAD\])\s{0,4}\Z"
)
_MAX_SPECIAL_TOKEN_LENGTH = 64
_MAX_IMAGE_PIXELS = 64_000_000
_LABEL_COLUMNS = ("label", "answer", "solution")


def make_request(batch: Batch) -> dict[str, list[Any]]:
    """Returns the lists of a request, in the order in which a reward function takes them as arguments."""
    return {
        "query": list(map(_query, batch)),
        "prompts": [response.prompt.text for response in batch],
        "labels": ["" if response.prompt.label is None else copy.deepcopy(response.prompt.label) for response in batch],
    }


def _query(response: Response) -> str:
    """Returns the transcript. An image's tokens spell nothing, so a prompt with images is written as in `prompts`."""
    if not (response.prompt.images and response.decode):
        return response.transcript
    episode = response.completion.episode  # its tokens may begin with the end of its opening
    start = episode.mask.index(True) if episode and any(episode.mask) else 0
    return response.prompt.text + response.decode(response.completion.token_ids[start:].tolist())


def read_reply(reply: Mapping[str, Any], batch: Batch, allow_none: bool, fix: str) -> list[Result]:
    """Returns each response's score or failure. `fix` is the advice to give if the number of rewards is wrong."""
    if "rewards" not in reply:
        raise RewardFailure(f"returned {reply!r:.120}, which has no 'rewards'.")
    rewards = to_python(reply["rewards"])
    if len(batch) == 1 and not isinstance(rewards, list):
        rewards = [rewards]
    logs = reply.get("extra_logs") or {}
    if not isinstance(logs, Mapping):
        raise RewardFailure(f"returned {logs!r:.60} as 'extra_logs'. Give a mapping of names to values.")
    if reply.get("scores") is not None:
        logs = {**logs, "scores": reply["scores"]}
    columns = {name: _per_response(to_python(values), len(batch)) for name, values in logs.items()}
    return [
        read_score(_scalar(value), response, {name: values[row] for name, values in columns.items()}, allow_none)
        for row, (value, response) in enumerate(
            zip(expect_one_per_response(rewards, "returned", batch, fix), batch, strict=True)
        )
    ]


def _per_response(values: Any, count: int) -> list[Any]:
    """Returns a value for each response from an entry of `extra_logs`, which may hold one for them all."""
    if isinstance(values, list) and len(values) == count:
        return list(map(_scalar, values))
    return [_scalar(values)] * count


def _scalar(value: Any) -> Any:
    """Unwraps a list of one item, which is what a model's head with one output gives for each response."""
    value = to_python(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class RewardRequest(BaseModel):
    """The body of a request to the server. Each `query` is a prompt and its response as one text."""

    query: list[str]
    prompts: list[str] | None = None
    labels: list[Any] | None = None
    images: list[list[str]] | None = None  # data URLs

    @model_validator(mode="after")
    def _lists_match(self) -> Self:
        for name, values in (("prompts", self.prompts), ("labels", self.labels), ("images", self.images)):
            if values is not None and len(values) != len(self.query):
                raise ValueError(f"{name} has {len(values)} items and query has {len(self.query)}")
        return self

    def responses(self) -> list[Response]:
        blanks, known = [""] * len(self.query), dict[str, Image]()
        for index, urls in enumerate(self.images or []):
            known |= {url: _as_image(f"images[{index}]", url) for url in urls if url not in known}
        images = [[known[url] for url in urls] for urls in self.images or blanks]
        rows = zip(self.query, self.prompts or blanks, self.labels or blanks, images, strict=True)
        return [_as_response(f"query[{index}]", *row) for index, row in enumerate(rows)]


def _as_image(origin: str, url: str) -> Image:
    """Reads a data URL. A request may name no file or address for the server to read."""
    if not url.startswith("data:"):
        raise UserError(f"{origin}: send each image as a data URL.")
    try:
        return Image.of_bytes(read_inline(url, allows_urls=False), origin, "its data URL", _MAX_IMAGE_PIXELS)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from error


def _as_response(origin: str, query: str, prompt: str, label: Any, images: list[Image]) -> Response:
    """Cuts the prompt and closing special tokens from a query. With no such token it counts as cut off."""
    label = None if label == "" else label
    text = _text_after_prompt(prompt, query)
    if text is None:
        log.warning("%s doesn't hold its prompt, so all of it is scored as the response.", origin)
        text = query
    end = len(text)
    while token := _LAST_SPECIAL_TOKEN.search(text, max(0, end - _MAX_SPECIAL_TOKEN_LENGTH), end):
        end = token.start()
    return Response(
        Prompt(origin, prompt, prompt, [], label, {"prompt": prompt} | dict.fromkeys(_LABEL_COLUMNS, label), images),
        Completion([], [], "eos" if end < len(text) else "length"),
        text[:end],
        lambda _: query,
    )


def _text_after_prompt(prompt: str, query: str) -> str | None:
    """Returns what follows the prompt in the query, or None if the prompt isn't there.

    Padding or a BOS may come before the prompt, and decoding may have changed its spaces.
    """
    if (start := query.find(prompt)) >= 0:
        return query[start + len(prompt) :]
    squeezed = "".join(prompt.split())
    offsets = [offset for offset, character in enumerate(query) if not character.isspace()]
    start = "".join(query.split()).find(squeezed)
    return query[offsets[start + len(squeezed) - 1] + 1 :] if squeezed and start >= 0 else None


def make_reply(scores: Scores) -> dict[str, Any]:
    """Returns the body of the server's reply. Clients average `extra_logs`, so it holds only columns of numbers."""
    columns = {
        name.removeprefix("reward/"): list(map(bool, column)) if name.endswith("/fallback") else column
        for name, column in scores.columns.items()
        if name.startswith("reward/")
    }
    # The column `fallback` is sent even where no response took it, so that a client's mean is over all requests.
    with_fallback = [
        name.removeprefix("reward/").removesuffix("s") for name in scores.metrics if name.endswith("/fallbacks")
    ]
    logs = {
        name: list(map(float, column))
        for name, column in (dict.fromkeys(with_fallback, [0] * len(scores.values)) | columns).items()
        if all(isinstance(value, int | float) and math.isfinite(value) for value in column)
    }
    return {"rewards": scores.values, "extra_logs": logs}
