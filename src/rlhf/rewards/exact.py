"""Decides plain numbers and plain words exactly, and the cases that Math-Verify is known to get wrong."""

import re
from fractions import Fraction

_DECORATION = re.compile(r"\\?\$|[€£¥]|\\[!,;: ]|\*\*")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,100}|\d{1,300}|(?=\.\d))(?:\.\d{0,300})?(?:[eE][+-]?\d{1,3})?"
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    rf"(?P<sign>[+-]|negative|)\s*(?:(?P<units>\d{{1,9}}) (?=\d+/))?"
    rf"(?:\\[dt]?frac\{{(?P<top>{_DECIMAL})\}}\{{(?P<bottom>{_DECIMAL})\}}"
    rf"|(?P<whole>{_DECIMAL})(?:\s*/\s*(?P<divisor>{_DECIMAL}))?)(?:\s*(?P<scale>{'|'.join(_SCALES)})\b)?"
    r"\s*(?:(?P<percent>\\?%)|[-/]?(?P<unit>[A-Za-z]{2,}(?:[ /-][A-Za-z]+)*))?",
    re.ASCII,
)
# Words after a number that change its value, or that are a product of symbols, rather than name a unit.
_NOT_A_UNIT = re.compile(r"^(?:squared|cubed)\b|\b(?:pi|or|and|[abcnxyz]{2,3})\b", re.IGNORECASE)
_WORDS = re.compile(r"[A-Za-z]{3,}(?: [A-Za-z]+)*")
_IN_A_BASE = re.compile(r"([\dA-F]+)_\{?(\d+)\}?")
# Against a plain number: "3 hours 20 minutes" is more than one, and "17 + 8" may be the question itself.
_SEVERAL_NUMBERS = re.compile(r"\d\s*[A-Za-z]{2,}[A-Za-z ,]*\s\d")
_SUM_NOT_DONE = re.compile(r"[\d.,]+(?:\s*(?:[-+*]|\\times|\\cdot)\s*[\d.,]+)+")


def readings(answer: str) -> set[Fraction]:
    """The values of a plain number: two for a percentage, and none for anything that is no plain number."""
    found = _NUMBER.fullmatch(_plain(answer))
    if found is None or _NOT_A_UNIT.search(found["unit"] or ""):
        return set()
    top, bottom = (
        Fraction(part.replace(",", ""))
        for part in (found["top"] or found["whole"], found["bottom"] or found["divisor"] or "1")
    )
    if bottom == 0:
        return set()
    sign = -1 if found["sign"] in ("-", "negative") else 1
    value = sign * (int(found["units"] or 0) + top / bottom) * _SCALES.get(found["scale"], 1)
    return {value, value / 100} if found["percent"] else {value}


def decide(answer: str, label: str) -> bool | None:
    """None if it takes algebra to tell."""
    given, wanted = readings(answer), readings(label)
    if given and wanted:
        return given == wanted if len(given) == len(wanted) else bool(given & wanted)
    answer, label = _plain(answer), _plain(label)
    if wanted and (_SEVERAL_NUMBERS.search(answer) or _SUM_NOT_DONE.fullmatch(answer)):
        return False
    if (ours := _IN_A_BASE.fullmatch(answer)) and (theirs := _IN_A_BASE.fullmatch(label)):
        return ours.groups() == theirs.groups()
    # As products of symbols, "tea" and "eat" would be equal.
    if _WORDS.fullmatch(answer) and _WORDS.fullmatch(label):
        return answer.casefold() == label.casefold()
    return True if answer == label else None


def _plain(answer: str) -> str:
    answer = _TEXT.sub(r"\1", answer.replace("{,}", ",").replace("\N{MINUS SIGN}", "-"))
    return _DECORATION.sub("", answer).strip()
