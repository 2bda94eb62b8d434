"""Finds where a response's images belong in the texts that a report shows of it."""

from pathlib import Path
from typing import Any

from rlhf.images.markers import TAG
from rlhf.images.sources import is_image_part
from rlhf.reporting.samples import Record, display_texts, image_paths

# While a text is redacted and shortened, each image is one private-use character, which can't be cut in two.
_FIRST_MARK = 0x100000
_MOST_IN_A_TEXT = 8


def texts_with_images(line: Record) -> dict[str, list[str | Path]]:
    """Returns `display_texts` in pieces, with each image's file in the place of its tag, or else before the text."""
    files: dict[str, Path] = {}

    def marks_of(paths: list[str]) -> list[str]:
        new = {chr(_FIRST_MARK + len(files) + place): Path(path) for place, path in enumerate(paths)}
        files.update(new)
        return list(new)

    def marked(content: Any, marks: list[str]) -> Any:
        """Puts marks at the tags of a text or a chat, and takes them from the list."""
        if isinstance(content, str):
            first, *rest = content.split(TAG, len(marks))
            return first + "".join(marks.pop(0) + text for text in rest)
        if not isinstance(content, list):
            return content
        return [in_message(each, marks) if isinstance(each, dict) else each for each in content]

    def in_message(message: dict[str, Any], marks: list[str]) -> dict[str, Any]:
        content, own = message.get("content"), marks_of(image_paths(message))
        if isinstance(content, list) and any(map(is_image_part, content)):  # outputs.jsonl keeps the data's parts
            content = "".join(map(of_part, content))
        content = marked(content, own or marks)
        return (
            message | {"content": f"{''.join(own)}{content or ''}" if own else content} if content or own else message
        )

    def of_part(part: Any) -> str:
        if is_image_part(part):
            return "".join(marks_of(image_paths(part))) or TAG
        return str(part.get("text", part) if isinstance(part, dict) else part)

    unplaced = marks_of(image_paths(line))
    changed = {name: marked(line[name], marks) for name, marks in (("prompt", unplaced), ("turns", [])) if name in line}
    texts = display_texts({**line, **changed})
    if unplaced:
        texts["prompt"] = "".join(unplaced) + "\n" + texts.get("prompt", "")
    return {name: _pieces(text, files) for name, text in texts.items()}


def _pieces(text: str, files: dict[str, Path]) -> list[str | Path]:
    """Splits a text at its marks. Of too many images, those in the middle stay tags."""
    places = [place for place, character in enumerate(text) if character in files]
    if len(places) > _MOST_IN_A_TEXT:
        del places[_MOST_IN_A_TEXT // 2 : -_MOST_IN_A_TEXT // 2]
    as_tags, pieces, start = dict.fromkeys(map(ord, files), TAG), list[str | Path](), 0
    for place in places:
        pieces += [text[start:place].translate(as_tags), files[text[place]]]
        start = place + 1
    return [piece for piece in [*pieces, text[start:]] if piece]
