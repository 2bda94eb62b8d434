"""Finds the final answer in a response or in a worked solution."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# "#### 2. Add them" is a Markdown heading, and "Answer:" above "1. Add them" opens a list.
_LIST_ITEM = r"\d+[.)][ \t]+\S"
_HASHES = re.compile(rf"(?<!#)####(?!#)(?![ \t]*{_LIST_ITEM})[ \t]*(\S[^\n]*)")
_ANNOUNCEMENT = re.compile(
    rf"(?:(?i:\banswer[ *]*+(?:is\b(?! not\b)[ *]*+:?+|:))|^A:)(?![ *]*+\n\s*+{_LIST_ITEM})[\s*]*+", re.MULTILINE
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n")
_CALCULATOR = re.compile(r"<<[^<>]*>>")
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,} [A-Za-z]{2,}")

# A price such as "$5 and $6" is no formula: its second $ follows a space or leads a digit.
_FORMULA = r"\$\$([^$]{1,400})\$\$|\$([^$\s](?:[^$\n]{0,400}[^$\s\\])?)\$(?!\d)|\\\((.{1,400}?)\\\)|\\\[(.{1,400}?)\\\]"
# The whole word round a digit and all that changes its value, so that "2\sqrt{3}", "2 1/2" or "5 or 6" is never read
# as one of its numbers.
_WORD = r"(?=[^\s=]*\d)[^\s=]+"
_MORE = rf"(?<![.,;:!?])(?: (?:[-+*/]|or) {_WORD}| \d+/\d+| (?:hundred|thousand|[a-z]+illion)\b)"
_QUANTITY = rf"(?<![^\s=])((?:\\pm |± |negative )?{_WORD}(?:{_MORE})*)"
_VALUE = re.compile(f"{_FORMULA}|{_QUANTITY}", re.DOTALL)


def after_thinking(text: str) -> str:
    """Reasoning that was never closed holds no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def last_boxed(text: str) -> str | None:
    """None too if the last box is empty or was cut off."""
    opening = _last(_BOX, text)
    if opening is None or opening[1]:
        return opening and opening[1]
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[opening.end() : brace.start()].strip() or None
    return None


def label_answer(label: str) -> str:
    """A label is a bare answer, or a solution that marks one."""
    marked = _last(_TAGGED, label) or _last(_HASHES, label)
    return last_boxed(label) or (marked[1].strip() if marked else _announced(label, numeric=False)) or label.strip()


def response_answer(text: str, numeric: bool) -> str | None:
    """A box wins over <answer> or `####`, which win over "the answer is", which wins over the last value."""
    text = _CALCULATOR.sub("", after_thinking(text))
    if _BOX.search(text):
        return last_boxed(text)
    return _marked(text, numeric) or _announced(text, numeric) or next(reversed(_values(text)), None)


def _marked(text: str, numeric: bool) -> str | None:
    """What is marked is judged whole, unless it is a sentence round one value."""
    found = _last(_TAGGED, text) or _last(_HASHES, text)
    if found is None or (found.re is _HASHES and found[1][0].isalpha() and text[found.end() :].strip()):
        return None
    content = found[1].strip()
    values = _values(content)
    if len(values) == 1 and (_VALUE.fullmatch(content) or (numeric and _PROSE.search(content))):
        return values[0]
    return _trimmed(content) if numeric else content.rstrip(".")


def _announced(text: str, numeric: bool) -> str | None:
    """A number counts only if it comes at once: in "Answer: After 3 days she has 18" the last one is meant."""
    found = _last(_ANNOUNCEMENT, text)
    if found is None:
        return None
    rest = text[found.end() :]
    if formula := re.match(_FORMULA, rest, re.DOTALL):
        return _value(formula) if numeric else _content(formula)
    sentence = _SENTENCE_END.split(rest, maxsplit=1)[0].strip(" *")
    if not numeric:
        formula = re.search(_FORMULA, sentence)
        return sentence if formula is None else _content(formula)
    value = _VALUE.match(sentence.rpartition("=")[2].strip())
    return value and _value(value)


def _values(text: str) -> list[str]:
    return [_value(match) for match in _VALUE.finditer(text)]


def _value(match: re.Match[str]) -> str:
    return _trimmed(_content(match))


def _content(match: re.Match[str]) -> str:
    """A quantity, or a formula less its delimiters."""
    return next(filter(None, match.groups())).strip()


def _trimmed(value: str) -> str:
    value = value.rpartition("=")[2].strip().lstrip("*_`'\"").rstrip("*_`'\".,;:!?")
    return value if value.count("(") == value.count(")") else value.strip("()")


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)
