"""Shows a response's images to a reward model through its own processor, or leaves them out for one that has none."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlhf.data.chat import PromptFormat
from rlhf.errors import UserError
from rlhf.images.image import Image, by_id, measured
from rlhf.images.markers import TAG, marker, with_markers, with_tags, with_texts
from rlhf.images.processor import Processor
from rlhf.types import Completion, Response


def measured_by(processor: Processor | None, response: Response) -> tuple[Image, ...]:
    """Returns a response's images with the tokens that they have in the reward model, which may be none of them."""
    if processor is None:
        return ()
    for image in response.images:
        if image.fault:
            raise UserError(f"{image.origin}: {image.fault}")
    try:
        return tuple(map(processor.measured, response.images))
    except UserError as error:
        raise UserError(f"{response.prompt.origin}: for the reward model, {error}") from error


def with_image_places(response: Response, form: PromptFormat) -> Response:
    """Returns the response with a marker in the place of each image, or with nothing there if `form` can't show it."""
    prompt, old, processor = response.prompt, response.completion, form.processor
    # The model would take a placeholder that a text spells for a part of an image.
    spellings = [processor.image_token, form.tokenizer.decode(processor.placeholder)] if processor else []
    tags = [TAG, processor.image_token.join(processor.frame), TAG.join(processor.frame)] if processor else [TAG]
    place = re.compile("|".join(map(re.escape, tags)))

    def plain(text: str) -> str:
        while (less := _without(with_tags(text, ""), spellings)) != text:
            text = less
        return text

    def placed(text: str, left: list[Image]) -> str:
        first, *rest = place.split(text, len(left)) if left else [text]
        shown = [left.pop(0) for _ in rest]
        places = [marker(image) if processor else "" for image in shown]
        return "".join(map(str.__add__, ["", *places], map(plain, [first, *rest])))

    left = list(prompt.images)
    content = with_texts(prompt.content, lambda text: placed(text, left))
    if left and processor:  # a server is sent the prompt in the policy's template, whose image token may be another
        content = with_markers(content, left)
    later = response.images[len(prompt.images) :]
    turns = [
        turn | {"content": placed(turn["content"] or "", [] if turn["role"] == "assistant" else later)}
        for turn in response.turns
    ]
    is_bare = isinstance(prompt.content, str) and _is_same_but_for_images(prompt.content, prompt.text)
    return replace(
        response,
        prompt=replace(prompt, content=content, text=content if is_bare else prompt.text.replace(TAG, "")),
        text=plain(response.text),
        completion=Completion(
            old.token_ids, old.logprobs, old.stop_reason, old.episode and replace(old.episode, turns=turns)
        ),
    )


def _without(text: str, spellings: Sequence[Any]) -> str:
    for spelling in spellings:
        text = text.replace(spelling, "")
    return text


def _is_same_but_for_images(content: str, text: str) -> bool:
    """Tells whether the text that the policy saw is the prompt itself, with the policy's own token for each tag."""
    return re.fullmatch(r"<[^<>\s]+>".join(map(re.escape, content.split(TAG))), text) is not None


def last_tokens(token_ids: list[int], limit: int | None, images: Sequence[Image]) -> list[int]:
    """Returns at most `limit` tokens from the end. An image that the cut would go through is left out whole."""
    start = max(0, len(token_ids) - (limit or len(token_ids)))
    if cut := [each for each in token_ids[:start] if each < 0]:
        for _ in range(-cut.count(cut[-1]) % measured(by_id(images)[cut[-1]]).count):
            start = token_ids.index(cut[-1], start) + 1
    return token_ids[start:]
