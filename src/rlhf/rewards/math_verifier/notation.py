"""Rewrites an answer or a label in one LaTeX spelling, so that how it was typed doesn't change its verdict."""

import re
import unicodedata
from functools import lru_cache

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# What stands between the items of a list. A comma with no space after it may be a thousands separator instead.
SEPARATOR = re.compile(r"(,? (?:and|or) |, |; ?)")
# Two letters in a row that are not part of a LaTeX command.
WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}")

# Math-Verify reads Greek letters and several other signs as they are.
_UNICODE = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{DOUBLE-STRUCK CAPITAL R}": r"\mathbb{R}",
        "°": r"^\circ ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "∈": r"\in ",
        "⩽": r"\le ",
        "⩾": r"\ge ",
        "∛": "√[3]",
        "\N{IDEOGRAPHIC FULL STOP}": ".",
    }
)
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SUPERSCRIPT = re.compile("[⁺⁻⁰¹²³⁴-⁹ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉]+")

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TOKEN = r"\\[A-Za-z]+(?![A-Za-z{\[])|[A-Za-z\d]"
_FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol) ?"
_FONT_GROUP = re.compile(rf"{_FONT}({_GROUP})")

# Patterns and their replacements, which are applied in this order.
_REWRITES = [
    # Formula delimiters, Markdown, currency signs, spacing and the sizes of brackets.
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    (r"\\?\$|(?<!\\)\\[()\[\]]|\*\*|`|[€£¥]|\\!\s*|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![A-Za-z])", ""),
    (r"\{,\}", ","),
    # A space may group thousands, but not after the base of "\log_2 128".
    (r"(?<![_^].)(?<=\d)(?:,?\\,| )(?=\d{3}(?![\d/]))", ","),
    (r"(?:(?<!\\)\\[,;: ]|\\q?quad|~|\s)+", " "),
    # Short and plain-text forms.
    (r"\\[dtc]frac", r"\\frac"),
    (r"(?<![\\A-Za-z])pi\b", r"\\pi"),
    (r"(?:√|(?<![\\A-Za-z])sqrt)(\[3\])? ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt\1{\2}"),
    (r"√(\[3\])? ?(\d+(?:\.\d+)?)", r"\\sqrt\1{\2}"),
    (r"√", r"\\sqrt "),
    (rf"(\\frac|\\sqrt(?: ?\[3\])?) ?({_TOKEN})", r"\1{\2}"),
    (rf"(\\frac) ?({_GROUP}) ?({_TOKEN})", r"\1\2{\3}"),
    # Math-Verify would add up "1 2", as it does the mixed number "1 1/2".
    (r"(?<![_^].)(?<=\d) (?=\d++(?!/))", ", "),
    # Math-Verify takes the i of "2 i" for another symbol than that of "2i".
    (r"(?<=\d)i\b", " i"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", " "),
    # A set that is given by a condition, such as {x | x > 3}, becomes the condition.
    (r"^ ?\\?\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\||:|\\mid)(.+?)\\?\}[ .]*$", r"\1"),
    (rf",? ?{_FONT}\{{,? ?(and|or) ?\}} ?", r" \1 "),
]

# Outside \text{}, two letters are more often a product of symbols, as in "2mn", so short units have to be known.
_SHORT_UNIT = r"(?i:(?:[ckm]m|[km]g|ml|yd|lb|hr|yr)s?|ft|in|mi|oz|mph|k[mp]h|kwh|[ap]\.?m|sq|cc|st|nd|rd|th|m/s)\b"
_LONG_UNIT = r"(?![abcixyz]+\b)(?=[A-Za-z]*[aeiouy])[A-Za-z]{3,}"
# A bold letter is a vector, not a unit.
_UNIT_FONT = rf"(?!\\(?:mathbf|boldsymbol) ?\{{ ?[A-Za-z]\}}){_FONT}"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=[ /-]))(?<!:\d\d)(?<!:\d\d )[ /-]?"
    rf"(?:{_UNIT_FONT}\{{(?! ?[eixyz]\}})[A-Za-z ./-]+\}}|(?:{_SHORT_UNIT}|{_LONG_UNIT})[A-Za-z ./-]*+)"
    rf"(?: ?{_FONT}\{{[A-Za-z ./-]+\}})*(?:\^\{{?[23]\}}?)? ?$"
)
_CHANGES_THE_VALUE = re.compile(
    r"^(?:squared|cubed|factorial|sin|cos|tan|log|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten)ths"
    r"|(?:hundred|thousand|million)ths)\b|\b(?:or|and|not|least|most|infinity)\b",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)  # a group shares its label, and often its answer
def normalize(answer: str) -> str:
    """Returns the answer in plain LaTeX, without its delimiters, fonts, units or closing full stop."""
    answer = _from_unicode(answer).strip()
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    answer = _without_units(answer.strip().rstrip("."))
    while (plain := _FONT_GROUP.sub(lambda font: f" {font[1][1:-1]} ", answer)) != answer:
        answer = plain
    # A unit may have shared a font with its number, as in \text{5 cm}.
    return _without_units(" ".join(answer.split()).rstrip(". "))


def _from_unicode(text: str) -> str:
    """Rewrites Unicode signs as LaTeX. NFKC would make 2² into 22 and 2½ into 21/2, so those are marked first."""
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", _SUBSCRIPT.sub(r"_{\g<0>}", text))
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    # Twice, since NFKC both removes signs that the table has and produces some.
    return unicodedata.normalize("NFKC", text.translate(_UNICODE)).translate(_UNICODE)


def _without_units(answer: str) -> str:
    return "".join(map(_without_unit, SEPARATOR.split(answer)))


def _without_unit(item: str) -> str:
    """Drops the words after a value, as in "5 square feet", but keeps those that change it, as in "5 million"."""
    unit = _UNIT.search(item)
    if unit is None:
        return item
    value, words = item[: unit.start()].rstrip(), " ".join(WORD.findall(unit[0]))
    if WORD.search(value) or not re.search(r"\d|\\pi", value) or _CHANGES_THE_VALUE.search(words):
        return item
    if words.startswith("percent"):
        return value + r"\%"
    singulars = (word.removesuffix("s") for word in words.lower().split())
    return " ".join([value, *(word for word in singulars if word in SCALES)])
