"""The pass over the arguments before Hydra: reads `key=value`, and quotes what Hydra's grammar would refuse or alter.

That grammar decides what is a list, a number or a sweep. Other text, such as `~/é.jsonl` or `007`, stays as typed.
"""

import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override as Parsed
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from rlhf.errors import UserError

_ARGUMENT = re.compile(r"(?P<sign>\+{0,2}|~)(?P<key>[\w$-]+(?:[./@][\w$-]+)*)(?:=(?P<text>.*))?", re.DOTALL)
_STRUCTURED = re.compile(r"""['"\[\](){}]""")
_ITEM = r"""(?:'[^']*'|"[^"]*"|[^,'"\[\]{}])+"""
# Text that merely starts and ends with a quotation isn't quoted. An apostrophe within a word closes nothing.
_QUOTED = re.compile(r"""(["'])(?:(?!\1).|(?<=\w)'(?=\w))*\1""", re.DOTALL)
# Here a newline is wanted far more often than a backslash, and is hard to type in a shell.
_TAKES_NEWLINES = re.compile(r"generator\.stop|data\.input_template|.*\.step_separator")
# In these a comma, a brace or ${ is part of the text.
_FREE_TEXT_KEY = re.compile(r"data\.(input_template|system_prompt|step_marker|delimiter)|.*\.step_separator")


@dataclass(frozen=True)
class Override:
    """One argument as the user typed it. `sign` is Hydra's `+`, `++` or `~` before the key."""

    key: str
    text: str | None  # None removes the key
    sign: str = field(default="", kw_only=True)

    @property
    def is_hydra_key(self) -> bool:
        """Says whether the key is one of Hydra's own, such as `hydra.run.dir` or `hydra/launcher`."""
        return re.match(r"hydra[./]", self.key) is not None

    def as_typed(self) -> str:
        """Writes it for Hydra to apply, with quotes only where its grammar would refuse the text, as it does `~/a`."""
        if self.text is None:
            return f"~{self.key}"
        return f"{self.sign}{self.key}={self.text if _parse(self.text) else quoted(self.text)}"

    def for_hydra(self) -> str:
        """Writes it so that Hydra's parser reads one value, and a sweeper hands back the same line."""
        key = re.sub(r"[^\x00-\x7f]+", lambda odd: f"${odd[0].encode().hex()}", self.key)
        if self.text is None:
            return f"~{key}"
        parsed = _parse(self.text)
        is_plain = parsed and not parsed.is_sweep_override() and parsed.get_value_element_as_str() == self.text
        if is_plain and ("${" not in self.text or self._interpolates):
            return f"{self.sign}{key}={self.text}"
        return f"{self.sign}{key}={quoted(escaped(self.text))}"

    @property
    def _interpolates(self) -> bool:
        return not _FREE_TEXT_KEY.fullmatch(self.key)

    @property
    def is_sweep_function(self) -> bool:
        """Says whether it is a `range()`, a `glob()`, an `interval()` or the like, which only a sweeper expands."""
        parsed = None if self.text is None or _FREE_TEXT_KEY.fullmatch(self.key) else _parse(self.text)
        return bool(parsed and parsed.is_sweep_override() and parsed.value_type != ValueType.SIMPLE_CHOICE_SWEEP)

    def value(self, current: Any = None) -> Any:
        """Parses the text into a value. The setting's `current` value tells whether `1.50` is a number or a name."""
        text = self.text or ""
        if _FREE_TEXT_KEY.fullmatch(self.key) and text != "null":
            prose = _with_newlines(_unquoted(text)) if _TAKES_NEWLINES.fullmatch(self.key) else _unquoted(text)
            return escaped(prose)
        if _TAKES_NEWLINES.fullmatch(self.key) and "\\n" in text:
            value = _parse_collection(text) if text[0] + text[-1] == "[]" else _unquoted(text)
            return list(map(_with_newlines, value if isinstance(value, list) else [value]))
        parsed = _parse(text)
        if parsed is None:
            return _parse_collection(text) if text[0] + text[-1] in ("[]", "{}") else text
        if parsed.is_sweep_override():
            raise UserError(
                f"{self.key}={text} gives several values. Add -m to run a job for each, write a list as [a,b], "
                f"or quote text with a comma: {self.key}=\"'{text}'\""
            )
        value = parsed.value()
        if isinstance(value, str):
            return value if text[:1] in ("'", '"') else text
        is_number = type(value) in (int, float)
        return text if is_number and str(value) != text and type(current) not in (int, float) else value

    def choices(self) -> list["Override"]:
        """Returns one override for each of the values between commas."""
        if self.text is None or (_FREE_TEXT_KEY.fullmatch(self.key) and self.text[:1] not in ("'", '"')):
            return [self]
        if not _STRUCTURED.search(self.text):
            return [replace(self, text=text.strip()) for text in self.text.split(",")]
        parsed = _parse(self.text)
        if parsed is None or parsed.value_type != ValueType.SIMPLE_CHOICE_SWEEP:
            return [self]
        return [replace(self, text=text) for text in parsed.sweep_string_iterator()]


@dataclass(frozen=True)
class PythonOverride(Override):
    """An override that was given to `rlhf.api.compose` as a Python value, and so needs no parsing."""

    given: Any

    @classmethod
    def of(cls, key: str, value: Any) -> "PythonOverride":
        return cls(key, str(value), value)

    def value(self, current: Any = None) -> Any:
        return escaped(self.given)

    @property
    def _interpolates(self) -> bool:
        return False


def escaped(value: Any) -> Any:
    """Escapes every `${` in a value, so that OmegaConf reads it as text and not as an interpolation."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Parsed | None:
    """Parses a value with Hydra's grammar, or returns None if the grammar refuses it."""
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _parse_collection(text: str) -> Any:
    """Parses a flat list or mapping that Hydra's grammar refuses, such as [~/a.jsonl] or [</answer>,####]."""
    inside = text[1:-1]
    if not re.fullmatch(f"{_ITEM}(?:,{_ITEM})*", inside):
        return text
    items = [item.strip() for item in re.findall(f"({_ITEM})(?:,|$)", inside)]
    if text[0] == "[":
        return list(map(_unquoted, items))
    pairs = [item.partition(":") for item in items]
    return {name.strip(): _unquoted(value.strip()) for name, _, value in pairs} if all(p[1] for p in pairs) else text


def _with_newlines(text: str) -> str:
    r"""Turns each typed \n into a newline. A doubled backslash prevents that, as in \\neq for LaTeX's \neq."""
    return "\\n".join(part.replace("\\n", "\n") for part in text.split("\\\\n"))


def _unquoted(item: str) -> str:
    return item[1:-1] if _QUOTED.fullmatch(item) else item


def read_override(argument: str) -> Override:
    """Splits an argument such as `key=value`, `+key=value` or `~key` into its parts."""
    found = _ARGUMENT.fullmatch(argument)
    if found is None or (found["text"] is None and found["sign"] != "~"):
        raise UserError(f"Can't read {argument!r}. Settings are written key=value, with no spaces round the =.")
    return Override(found["key"], None if found["sign"] == "~" else found["text"], sign=found["sign"])
