"""Writes settings.md from the defaults and comments in conf/: python docs/write_settings.py"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rlhf.config.groups import GROUPS, LIST_GROUPS, Groups
from rlhf.config.help import Option, YamlKey, common_lines, read_option

PAGE = Path(__file__).with_name("settings.md")

_START = """\
<!-- Made from conf/ by `python docs/write_settings.py`. Change the comments there, not this page. -->
# Settings

Every key, with its default. A key whose default is `???` must be set, by you or by an option.
[Configuration](configuration.md) says how, and which option each group starts with. `--help` shows the values of one
command."""
_CONDITIONAL = re.compile(r"\$\{rlhf\.if:\$\{(?P<key>[\w.]+)\},(?P<then>[^,]+),(?P<otherwise>[^,]+)\}")


def page() -> str:
    groups = Groups()
    sections: dict[str, list[YamlKey]] = {"General": [], **{group: [] for group in GROUPS}}
    for line in common_lines(groups):
        is_general = "." not in line.key and line.default is not None
        sections.setdefault("General" if is_general else line.key.partition(".")[0], []).append(line)
    blocks = [_START, " · ".join(f"[{name}](#{name.lower()})" for name in sections)]
    for name, lines in sections.items():
        blocks += [f"## {name}", _keys(lines), *(_options(name, groups) if name in GROUPS else ())]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _options(group: str, groups: Groups) -> Iterator[str]:
    options = {name: read_option(group, name, groups) for name in groups.options(group)}
    shared = _in_every_entry(options) if group in LIST_GROUPS else []
    yield _keys(shared)
    changes = [(f"`{name}`", _named(option.parents), _changes(option)) for name, option in options.items()]
    yield _table((f"`{group}=`", "Has the keys of", "Sets"), [row for row in changes if any(row[1:])])
    for name, option in options.items():
        if own := _keys([line for line in option.lines if line.comment and _of_any_entry(line) not in shared]):
            yield from (f"### {group}={name}", own)


def _of_any_entry(line: YamlKey) -> YamlKey:
    return replace(line, key=re.sub(r"\.[^.]+\.", ".<name>.", line.key, count=1))


def _in_every_entry(options: dict[str, Option]) -> list[YamlKey]:
    first, *others = ([_of_any_entry(line) for line in option.lines] for option in options.values())
    return [line for line in first if others and all(line in lines for lines in others)]


def _named(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _changes(option: Option) -> str:
    """A key without a comment is described elsewhere, and only gets another default."""
    choices = [f"`{group}={choice or 'null'}`" for group, choice in option.choices.items()]
    lines = [line for line in option.lines if line.default is not None and not line.comment]
    return ", ".join([*choices, *(_default(line, f"{line.key}=") for line in lines)])


def _default(line: YamlKey, before: str = "") -> str:
    if found := _CONDITIONAL.fullmatch(line.default or ""):
        return f"`{before}{found['otherwise']}` (`{found['then']}` with `{found['key']}`)"
    return "" if line.default is None else f"`{before}{line.default}`"


def _keys(lines: Sequence[YamlKey]) -> str:
    rows = [
        (f"`{line.key}`", _default(line), re.sub(r"([<*])", r"\\\1", line.comment))
        for line in lines
        if line.comment or line.default is not None
    ]
    return _table(("Key", "Default", "Meaning"), rows)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    filled = [column for column in range(len(head)) if any(row[column] for row in rows)]
    lines = [" | ".join(row[column].replace("|", "\\|") for column in filled) for row in (head, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(filled) + "|", *(f"| {x} |" for x in lines[1:])]) if rows else ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
