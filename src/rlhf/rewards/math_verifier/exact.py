"""Compares the normalised answers that need no algebra: plain numbers, words and the letters of choices."""

import re
from fractions import Fraction

from rlhf.rewards.math_verifier.choices import read_choice
from rlhf.rewards.math_verifier.notation import SCALES, SEPARATOR, normalize

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,100}|\d{1,300}|(?=\.\d))(?:\.\d{0,300})?(?:[eE][+-]?\d{1,3})?"
_ONE_LETTER_UNIT = "[mgshlLCF]"
_NUMBER = re.compile(
    rf"(?P<sign>[+-]|negative|)\s*(?:(?P<units>\d{{1,9}})(?: (?=\d+/)| ?(?=\\frac\{{\d)))?"
    rf"(?:\\frac\{{(?P<top>-?{_DECIMAL})\}} ?\{{(?P<bottom>-?{_DECIMAL})\}}"
    rf"|(?P<whole>{_DECIMAL})(?:\s*/\s*(?P<divisor>{_DECIMAL}))?)(?:\s*(?P<scale>{'|'.join(SCALES)}))?"
    rf"(?:\s*(?P<percent>\\?%)| {_ONE_LETTER_UNIT})?",
    re.ASCII,
)
_ASSIGNMENT = re.compile(r"([A-Za-z]) ?= ?([^=]+)")
# "3 + 4 = 7" and "m + n = 7" end in their answer. "x >= 7" and "x = 6, y = 7" don't.
_WORKING = re.compile(r"(?:(?![<>≤≥≠;]|,(?!\d{3})|(?<!\d)!=|\\[lgn]eq?\b|\b(?:and|or)\b).)*=(?!.*=)")
_WORDS = re.compile(r"(?i:no|[a-z]{3,})(?: [A-Za-z]+)*")
_IN_A_BASE = re.compile(r"([\dA-F]+)_\{?(\d+)\}?")
_TIME_OF_DAY = re.compile(r"0?(\d+:\d\d) ?([AP])\.?M")
# Against a plain number: "3 hours 20 minutes" is more than one, and "17 + 8" may be the question itself.
_SEVERAL_NUMBERS = re.compile(r"\d\s*(?!or |and )[A-Za-z]{2,}[A-Za-z ,]*\s\d")
_SUM_NOT_DONE = re.compile(r"[\d.,]+(?:\s*(?:[-+*]|\\times|\\cdot)\s*[\d.,]+)+")


def numeric_values(answer: str) -> set[Fraction]:
    """Returns the values of a plain number: two for a percentage, and none for anything that is no plain number."""
    found = _NUMBER.fullmatch(answer)
    if found is None:
        return set()
    top, bottom = (
        Fraction(part.replace(",", ""))
        for part in (found["top"] or found["whole"], found["bottom"] or found["divisor"] or "1")
    )
    if bottom == 0:
        return set()
    sign = -1 if found["sign"] in ("-", "negative") else 1
    value = sign * (int(found["units"] or 0) + top / bottom) * SCALES.get(found["scale"], 1)
    return {value, value / 100} if found["percent"] else {value}


def comparable_parts(answer: str, label: str) -> tuple[str, str]:
    """Returns the parts of an answer and a label that are to be compared, without what only one of them spells out."""
    answer_choice, label_choice = read_choice(answer), read_choice(label)
    if answer_choice and not label_choice and len(answer_choice.letters) == 1 and answer_choice.text:
        answer = normalize(answer_choice.text)
    if label_choice and not answer_choice and len(label_choice.letters) == 1 and label_choice.text:
        label = normalize(label_choice.text)
    # The label "x = 5" is just 5, unless the answer is an equation for something other than x.
    assignment = _ASSIGNMENT.fullmatch(label)
    if assignment and answer.partition("=")[0].strip() in (answer, assignment[1]):
        label = normalize(assignment[2])
    if "=" not in label and (working := _WORKING.match(answer)):
        answer = normalize(answer[working.end() :])
    if numeric_values(label):
        # Against a plain number, the m of "5m" is a unit and not a symbol.
        answer = re.sub(rf"(?<=\d)(?={_ONE_LETTER_UNIT}$)", " ", answer)
    return answer, label


def decide(answer: str, label: str) -> bool | None:
    """Returns whether the answer equals the label, or None if it takes algebra to tell."""
    if not answer or answer == label:
        return bool(answer)
    actual, expected = ([numeric_values(item) for item in _items(side)] for side in (answer, label))
    if all(actual) and all(expected):
        return all_match([[_same_number(item, other) for other in expected] for item in actual])
    if numeric_values(label) and (_SEVERAL_NUMBERS.search(answer) or _SUM_NOT_DONE.fullmatch(answer)):
        return False
    for pattern in (_IN_A_BASE, _TIME_OF_DAY):
        if (in_answer := pattern.fullmatch(answer.upper())) and (in_label := pattern.fullmatch(label.upper())):
            return in_answer.groups() == in_label.groups()
    # An equation's roots are listed with "or", but "A or C" doesn't say that both options are right.
    is_hedge = " or " in answer and " or " not in label
    if (chosen := read_choice(answer)) and (right := read_choice(label)):
        return chosen.letters == right.letters and not (is_hedge and len(chosen.letters) > 1)
    # As products of symbols, "tea" and "eat" would be equal.
    if (answer_words := _words(answer)) and (label_words := _words(label)):
        return answer_words == label_words and not is_hedge
    return None


def all_match(equal: list[list[bool]]) -> bool:
    """Returns whether two lists hold the same items, given whether each of one equals each of the other.

    Every item needs a match on the other side, so neither a part of the label nor a hedge is equal to it.
    """
    return all(map(any, equal)) and all(map(any, zip(*equal, strict=True)))


def _same_number(actual: set[Fraction], expected: set[Fraction]) -> bool:
    """Either reading of a percentage may equal a bare number, but 50% is not 0.5%."""
    return actual == expected if len(actual) == len(expected) else bool(actual & expected)


def _items(answer: str) -> list[str]:
    return SEPARATOR.split(answer)[::2]


def _words(answer: str) -> set[str]:
    """Returns the items of a list of words, such as "Ann and Bob", and none if it holds anything else."""
    items = _items(answer)
    return {item.casefold() for item in items} if all(map(_WORDS.fullmatch, items)) else set()
