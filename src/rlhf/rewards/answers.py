"""Finds the final answer in a response or in a worked solution."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# "#### Step 2" and "#### 2. Add them" are Markdown headings.
_HASHES = re.compile(r"(?<!#)####(?!#)(?![ \t]*\d+[.)][ \t]+\S)[ \t]*(\S[^\n]*)")
_ANNOUNCED = re.compile(
    r"(?i:\banswer[ *]*(?:is\b(?! not\b)[ *]*:?|:))[\s*]*(\S[^\n]*)|^A:[ \t]*(\S[^\n]*)", re.MULTILINE
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)")
_CALCULATOR = re.compile(r"<<[^<>]*>>")
# A price such as "$5 and $6" is no formula: its second $ follows a space or leads a digit.
_FORMULA = r"\$\$([^$]{1,400})\$\$|\$([^$\s](?:[^$\n]{0,400}[^$\s\\])?)\$(?!\d)|\\\((.{1,400}?)\\\)|\\\[(.{1,400}?)\\\]"
# The whole word round a digit, so that "2\sqrt{3}" or "1/2^{99}" is never read as one of its numbers.
_QUANTITY = r"(?<![^\s=])((?:\\pm\s+|±\s+)?(?=[^\s=]*\d)[^\s=]+)"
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
    return last_boxed(label) or _marked(label, numeric=False, headings=False) or label.strip()


def response_answer(text: str, numeric: bool) -> str | None:
    """A box wins over `####` or <answer>, which win over "the answer is", which wins over the last value.

    When the label is `numeric`, a phrase without a number, such as "the answer is as follows", is passed over.
    """
    text = _CALCULATOR.sub("", after_thinking(text))
    if _BOX.search(text):
        return last_boxed(text)
    return _marked(text, numeric, headings=True) or next(reversed(_values(text)), None)


def _marked(text: str, numeric: bool, headings: bool) -> str | None:
    for marker in (_TAGGED, _HASHES, _ANNOUNCED):
        found = _last(marker, text)
        if found is None:
            continue
        phrase = next(filter(None, found.groups()), "").strip()
        is_heading = headings and marker is _HASHES and phrase[0].isalpha() and text[found.end() :].strip()
        if not is_heading and (answer := _answer_in(phrase, numeric)):
            return answer
    return None


def _answer_in(phrase: str, numeric: bool) -> str | None:
    sentence = _SENTENCE_END.split(phrase, maxsplit=1)[0].strip(" *")
    if numeric:
        worked = re.sub(_FORMULA, "", sentence).count("=")
        return next(iter(_values(sentence.rpartition("=")[2] if worked else sentence, numeric)), None)
    formula = re.search(_FORMULA, sentence)
    return sentence if formula is None else next(filter(None, formula.groups())).strip()


def _values(text: str, numeric: bool = False) -> list[str]:
    found = (next(filter(None, match.groups())) for match in _VALUE.finditer(text))
    return [_trimmed(value) for value in found if not numeric or any(map(str.isdigit, value))]


def _trimmed(value: str) -> str:
    value = value.rpartition("=")[2].strip().lstrip("*_`'\"").rstrip("*_`'\".,;:!?")
    if value.count("(") != value.count(")"):
        value = value.strip("()")
    return value


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(reversed(list(pattern.finditer(text))), None)
