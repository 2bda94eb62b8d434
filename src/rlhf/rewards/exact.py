"""Decides the common cases, plain numbers and plain words, exactly and without a parser."""

import re
from fractions import Fraction

_DECORATION = re.compile(r"\\?\$|[€£¥]|\\[!,;: ]|\*\*")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}")
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,100}|\d{1,300}|(?=\.\d))(?:\.\d{0,300})?(?:[eE][+-]?\d{1,3})?"
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)\s*(?:\\[dt]?frac\{{(?P<top>{_DECIMAL})\}}\{{(?P<bottom>{_DECIMAL})\}}"
    rf"|(?P<whole>{_DECIMAL})(?:\s*/\s*(?P<divisor>{_DECIMAL}))?)"
    r"\s*(?:(?P<percent>\\?%)|[-/]?(?P<unit>[A-Za-z]{2,}(?:[ /-][A-Za-z]+)*))?",
    re.ASCII,
)
# Words after a number that change its value, or that are a product of symbols, rather than name a unit.
_NOT_A_UNIT = re.compile(r"\b(?:hundred|thousand|[a-z]+illion|dozen|squared|cubed|pi|or|and|[abcnxyz]{2,3})\b", re.I)
_WORDS = re.compile(r"[A-Za-z]{3,}(?: [A-Za-z]+)*")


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
    value = (-top if found["sign"] == "-" else top) / bottom
    return {value, value / 100} if found["percent"] else {value}


def decide(answer: str, label: str) -> bool | None:
    """None if it takes algebra to tell."""
    given, wanted = readings(answer), readings(label)
    if given and wanted:
        return given == wanted if len(given) == len(wanted) else bool(given & wanted)
    answer, label = _plain(answer), _plain(label)
    # As products of symbols, "tea" and "eat" would be equal.
    if _WORDS.fullmatch(answer) and _WORDS.fullmatch(label):
        return answer.casefold() == label.casefold()
    return True if answer == label else None


def _plain(answer: str) -> str:
    answer = _TEXT.sub(r"\1", answer.replace("{,}", ",").replace("\N{MINUS SIGN}", "-"))
    return _DECORATION.sub("", answer).strip()
