"""Reads the answer to a multiple-choice question: one letter or several, with or without the option's text."""

import re
from typing import NamedTuple

_LETTER = r"(?:\( ?[A-Ja-j] ?\)|\[[A-J]\]|[A-Ja-j]\b\)?)"
_LEAD = r"(?i:(?:options?|choices?) )?"
_ONLY_LETTERS = re.compile(rf"{_LEAD}{_LETTER}(?:(?:[ ,;&.]|\band\b|\bor\b)+{_LEAD}{_LETTER})*")
# "(C)" or "C)", but not the start of a formula such as "(a)^2".
_BRACKETED = r"(?:\( ?)?([A-Ja-j]) ?\)(?![(^_]| ?[+*/=]| ?- ?[a-z]$)"
# A bare letter needs a mark or a reason after it, or "A triangle" and "C + 1" would be choices.
_BARE = r"([A-J])(?: ?[.:] | - (?=[A-Za-z]{3})| (?=\()|,? (?=because|since|which))"
_WITH_TEXT = re.compile(rf"{_LEAD}(?:{_BRACKETED}|{_BARE}) ?[.:]?(.+)")
# A further letter in the option's text: one that is marked as "(D)", "D)" or "D.", or one that is listed, as in "or D".
_ANOTHER_OPTION = re.compile(
    r"(?<![^ ,;/])\(?([A-J])[).:](?= |$)|(?:^|[,;/]|\bor\b(?: \w+)?) ?([A-J])(?= ?$|[,;)]| or )"
)
# In "(D) Both (A) and (B)" and "C, because (A) is too small" the later letters are spoken of, not chosen.
_MENTIONS_OPTIONS = re.compile(r"^(?:both|neither)\b.*|\b(?:because|since|not)\b.*", re.IGNORECASE)


class Choice(NamedTuple):
    """The letters that were chosen, in upper case, and the option's text if it was given."""

    letters: frozenset[str]
    text: str = ""


def read_choice(answer: str) -> Choice | None:
    """Returns what a normalised answer chooses, or None if it doesn't start with an option's letter."""
    if _ONLY_LETTERS.fullmatch(answer):
        return Choice(frozenset(re.findall(r"\b[A-J]\b", answer.upper())))
    # "ACD" is three choices, but "CAB" is a word or an ordering.
    if answer and re.fullmatch("A?B?C?D?E?F?G?H?I?J?", answer):
        return Choice(frozenset(answer))
    found = _WITH_TEXT.fullmatch(answer)
    if found is None:
        return None
    letter, text = filter(None, found.groups())
    others = map("".join, _ANOTHER_OPTION.findall(_MENTIONS_OPTIONS.sub("", text.strip())))
    return Choice(frozenset([letter.upper(), *others]), text.strip())
