"""Builds HTML in which all is escaped that isn't marked as markup."""

import html
import re
from collections.abc import Iterable

_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")
_HUES = (215, 25, 150, 325, 270, 50, 185, 0)


class Html(str):
    """Only `tag` and the page's own constants make it."""


Content = str | Iterable["Content"]


def tag(name: str, *content: Content, **attributes: object) -> Html:
    """`name` may end in .class."""
    name, _, classes = name.partition(".")
    attributes = ({"class": classes} if classes else {}) | attributes
    listed = "".join(f' {key.replace("_", "-")}="{_escaped(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>{_escaped(content)}</{name}>")


def _escaped(content: Content) -> str:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return html.escape(_UNSEEN.sub(lambda found: ascii(found[0])[1:-1], content))
    return "".join(map(_escaped, content))


def colour(number: int, is_muted: bool = False) -> str:
    """A style. Past the chosen hues, the golden angle keeps neighbours apart."""
    hue = _HUES[number] if number < len(_HUES) else number * 137 % 360
    return f"color:hsl({hue} 32% 62%)" if is_muted else f"color:hsl({hue} 70% var(--tone))"


def swatch(style: str, label: Content) -> Html:
    return tag("span.key", tag("i", style=style), label)
