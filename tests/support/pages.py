"""The manual's pages, and the commands in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
SPAN = re.compile(r"`([^`]+)`")


def read(page):
    return page.read_text(encoding="utf-8")


def code(text):
    """Each line of a block that isn't in another language than the shell's, and each span in backticks."""
    blocks = [block for language, block in FENCE.findall(text) if language in ("", "sh", "bash")]
    lines = [line for block in blocks for line in re.sub(r"\\\n", " ", block).splitlines()]
    return lines + [" ".join(span.split()) for span in SPAN.findall(FENCE.sub("", text))]


def shell_commands(text):
    return [part for line in code(text) for part in re.split(r" (?:&&|\|\|?|>>?) | &$", line)]
