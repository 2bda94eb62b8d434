"""Finds the final answer in a response or in a worked solution."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from rlhf.rewards.math_verifier.choices import read_choice
from rlhf.rewards.math_verifier.notation import WORD, normalize

# A longer answer counts as wrong without being read, which bounds the time that patterns take outside the worker.
LONGEST_ANSWER = 2000

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# "#### 2. Add them" is a Markdown heading, and "Answer:" above "1. Add them" opens a list.
_LIST_ITEM = r"\d+[.)][ \t]+\S"
_HASHES = re.compile(rf"(?<!#)####(?!#)(?![ \t]*{_LIST_ITEM})[ \t]*(\S[^\n]*)")
_ANNOUNCEMENT = re.compile(
    r"(?:(?i:\b(?:answer|correct option|correct choice)(?:[ *]*+(?:is\b(?! not\b)[ *]*+:?+|:)|s are\b:?+|s:))|^A:)"
    rf"(?![ *]*+\n\s*+{_LIST_ITEM})[\s*]*+",
    re.MULTILINE,
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n")
_REASON = re.compile(r",? (?:because|since) ")
_CALCULATOR = re.compile(r"<<[^<>]*>>")
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,} [A-Za-z]{2,}")

# A price such as "$5 and $6" is no formula: its second $ follows a space or leads a digit.
_FORMULA = r"\$\$([^$]{1,400})\$\$|\$([^$\s](?:[^$\n]{0,400}[^$\s\\])?)\$(?!\d)|\\\((.{1,400}?)\\\)|\\\[(.{1,400}?)\\\]"
_SENTENCE = re.compile(rf"(?:{_FORMULA}|(?!{_SENTENCE_END.pattern}).)*+", re.DOTALL)
# The whole word round a digit and all that changes its value, so that "2\sqrt{3}", "2 1/2" or "x > 3" is never read
# as one of its numbers.
_NUMERIC_WORD = r"(?=[^\s=]*[\d¼-¾])[^\s=]+"
_INEQUALITY = r"(?:[<>]=?|!=|[≤≥≠]|\\[lgn]eq?\b)"
_BEFORE = rf"\\pm |± |negative |\b[a-z] ?{_INEQUALITY} ?"
_AFTER = (
    rf"(?<![.,;:!?])(?: [-+*/] {_NUMERIC_WORD}| (?:{_INEQUALITY}|\\cdot|\\times) [^\s=]+"
    r"| \d+/\d+| (?i:hundred|thousand|[a-z]+illion)s?\b)"
)
_POINT_OR_INTERVAL = r"[(\[][-\d\\][^\s,]{0,40}(?:, [-+\d\\∞][^\s,]{0,40}){1,9}[)\]]"
_QUANTITY = rf"(?<![^\s=])({_POINT_OR_INTERVAL}|(?:{_BEFORE})?{_NUMERIC_WORD}(?:{_AFTER})*)"
_VALUE = re.compile(f"{_FORMULA}|{_QUANTITY}", re.DOTALL)

_NAME = r"(?<![^\s$(,])[A-Za-z](?:_\w|_\{\w+\})? ?= ?"
_NAME_AT_END = re.compile(rf"{_NAME}\Z")
_ASSIGNMENT = re.compile(rf"{_NAME}[^=]+")
_OR = r"(?: [a-z]+)?,? \(?or(?: maybe| perhaps| possibly)?(?: it is)?"
_NEXT_VALUE = re.compile(rf"(?:[,;]|,? and|{_OR}| \\text\{{ ?(?:and|or) ?\}}) (?:{_NAME})?")
_CORRECTION_OR_CONCLUSION = re.compile(
    r"\b(?:wait|no|not|but|actually|rather|instead|mean|so|thus|hence|therefore|then|final|finally)\b", re.IGNORECASE
)


class _Span(NamedTuple):
    """A box or a value: where it lies in the text, and what it holds."""

    start: int
    end: int
    content: str


def last_boxed(text: str) -> str | None:
    """Returns what the last box holds, or None if there is no box or the last is empty or was cut off."""
    boxes = _boxes(text)
    return (boxes[-1].content or None) if boxes else None


def boxed_answers(text: str) -> list[str]:
    """Returns each boxed answer in turn. Boxes that are listed together make one answer."""
    return _join_lists(_boxes(text), text, _boxes_are_listed)


def label_answer(label: str) -> str:
    """Returns the answer that a worked solution marks, or the whole label if it marks none."""
    if last_boxed(label):
        return boxed_answers(label)[-1]
    marked = _last_match(_TAGGED, label) or _last_match(_HASHES, label)
    return (marked[1].strip() if marked else _announced_answer(label, numeric=False)) or label.strip()


def response_answer(text: str, numeric: bool) -> str | None:
    """Returns a response's final answer. `numeric` says that the label is a plain number.

    A box wins over <answer> or `####`, which win over "the answer is", which wins over how the response ends.
    """
    text = _CALCULATOR.sub("", text)
    if _BOX.search(text):
        return last_boxed(text) and boxed_answers(text)[-1]
    return _marked_answer(text, numeric) or _announced_answer(text, numeric) or _unmarked_answer(text, numeric)


def _marked_answer(text: str, numeric: bool) -> str | None:
    """Returns what <answer> or `####` marks. It is taken whole, unless it is a sentence round one value."""
    found = _last_match(_TAGGED, text) or _last_match(_HASHES, text)
    if found is None or (found.re is _HASHES and found[1][0].isalpha() and text[found.end() :].strip()):
        return None
    content = found[1].strip()
    values = _values(content)
    if len(values) == 1 and (_VALUE.fullmatch(content) or (numeric and _PROSE.search(content))):
        return values[0]
    return _announced_answer(content, numeric) or content


def _announced_answer(text: str, numeric: bool) -> str | None:
    """Returns what follows the last "The answer is", as far as the end of its sentence."""
    found = _last_match(_ANNOUNCEMENT, text)
    if found is None:
        return None
    rest = text[found.end() :]
    sentence = next(_SENTENCE.finditer(rest))[0].strip(" *")
    if numeric:
        # A number counts only if it comes at once: in "Answer: After 3 days she has 18" the last one is meant.
        if not (re.match(_FORMULA, sentence, re.DOTALL) or re.search(r"\bor\b|[<>!]=|, \w+ ?=", sentence)):
            sentence = sentence.rpartition("=")[2].strip()
        return _values(sentence)[0] if _VALUE.match(sentence) else None
    sentence = _REASON.split(sentence)[0].strip(" *")
    if re.search(_FORMULA, sentence, re.DOTALL) and not _is_choice(sentence):
        return next(iter(_values(sentence)), sentence)
    return sentence


def _unmarked_answer(text: str, numeric: bool) -> str | None:
    """Returns the last value, or a closing line that is all answer, such as "x + y = 1" or "C) 12 apples"."""
    ending = text.strip().rpartition("\n\n")[2]
    if not numeric and "\n" not in ending and (not _PROSE.search(ending) or _is_choice(ending)):
        has_lead_in = WORD.match(ending) and _VALUE.search(ending) and not _is_choice(ending)
        if not has_lead_in:
            return ending
    return next(reversed(_values(text)), None)


def _is_choice(text: str) -> bool:
    return len(text) <= LONGEST_ANSWER and read_choice(normalize(text)) is not None


def _boxes(text: str) -> list[_Span]:
    """Returns the boxes in order. Of a box within a box, the inner one counts."""
    openings = list(_BOX.finditer(text))
    limits = [opening.start() for opening in openings[1:]] + [len(text)]
    return [_box(opening, limit) for opening, limit in zip(openings, limits, strict=False)]


def _box(opening: re.Match[str], limit: int) -> _Span:
    """Reads the box that starts at `opening`. One that isn't closed before `limit` holds nothing."""
    if opening[1]:
        return _Span(*opening.span(), opening[1])
    depth = 1
    for brace in _BRACE.finditer(opening.string, opening.end(), limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return _Span(opening.start(), brace.end(), opening.string[opening.end() : brace.start()].strip())
    return _Span(opening.start(), limit, "")


def _values(text: str) -> list[str]:
    """Returns each number or formula in turn. Those that are listed together make one value."""
    spans = []
    for match in _VALUE.finditer(text):
        content = next(filter(None, match.groups())).strip().lstrip("*_`'\"").rstrip("*_`'\".,;:!?")
        if sum(map(content.count, "([")) != sum(map(content.count, ")]")):
            content = content.strip("()")
        spans.append(_Span(match.start(), match.start() + len(match[0].rstrip(".,;:!?")), content))
    return _join_lists(spans, text, _values_are_listed)


def _boxes_are_listed(first: _Span, second: _Span, text: str) -> bool:
    """Two boxes are a list if no words part them, or if they share a sentence that doesn't replace the first."""
    between = text[first.end : second.start]
    if set(WORD.findall(between.lower())) <= {"and", "or"}:
        return True
    if _SENTENCE_END.search(between) or _CORRECTION_OR_CONCLUSION.search(between):
        return False
    return bool(re.search(r"[,;]|\b(?:and|or)\b", between))


def _values_are_listed(first: _Span, second: _Span, text: str) -> bool:
    """Two values are a list if only "and", "or" or a comma parts them, and they aren't steps of the working."""
    between = text[first.end : second.start]
    if not _NEXT_VALUE.fullmatch(between):
        return False
    one, other = (_with_name(span, text) for span in (first, second))
    if "=" in other and not all(map(_ASSIGNMENT.fullmatch, (one, other))):
        return False
    # In "In 2020, 15 people came" the comma opens a clause.
    return not (between == ", " and re.match(r" (?!and |or )[A-Za-z]", text[second.end : second.end + 5]))


def _join_lists(spans: list[_Span], text: str, are_listed: Callable[[_Span, _Span, str], bool]) -> list[str]:
    """Returns what the spans hold, with the neighbours that are listed together joined into one answer."""
    lists = [[span] for span in spans[:1]]
    for previous, span in pairwise(spans):
        if previous.content and are_listed(previous, span, text):
            lists[-1].append(span)
        else:
            lists.append([span])
    return [_join_items(items, text) for items in lists]


def _join_items(items: list[_Span], text: str) -> str:
    if len(items) == 1:
        return items[0].content
    separator = " or " if re.search(r"\bor\b", text[items[0].end : items[-1].start]) else ", "
    return separator.join(dict.fromkeys(_with_name(item, text) for item in items))


def _with_name(span: _Span, text: str) -> str:
    """Returns what the span holds, with the "x = " before it, which says which of several answers it is."""
    name = _NAME_AT_END.search(text, max(span.start - 20, 0), span.start)
    return (name[0] if name else "") + span.content


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)
