"""Holds every page to the product: its commands, recipes, keys, links, sessions, extras and quoted messages."""

import argparse
import ast
import importlib
import re
import runpy
import shlex
import tomllib
from contextlib import suppress
from functools import cache
from types import NoneType, SimpleNamespace, UnionType
from typing import Literal, Union, get_args, get_origin

import pytest
import torch
from hydra.utils import get_class

from rlhf.config.command_line import compose_rewards, plan
from rlhf.config.groups import GROUPS, LIST_GROUPS, Groups
from rlhf.config.help import common_lines, descriptions, read_option
from rlhf.config.recipes import named_recipes
from rlhf.config.validation import validate, validate_rewards
from rlhf.settings import NameIn, Settings
from rlhf.train.job import Job
from support.pages import FENCE, PAGES, ROOT, SPAN, code, read, shell_commands

COMMAND = re.compile(r"-m (?:-- )?(rlhf\.\w+)\b(?! -sc )(.*)")  # test_hydra.py runs -sc in a shell
SETTING = re.compile(r"""(?:^|(?<=\s))['"+~]*([a-z_]+(?:\.(?:\w+|<\w+>))*)(?:=(\S*)|(?=[.…*]*(?:\s|$)))""")
FILE = re.compile(r".*\.(py|md|json|jsonl|csv|yaml|html|txt|safetensors)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands(text):
    """A capital N stands for a number."""
    for command in shell_commands(text):
        if found := COMMAND.search(command):
            yield found[1], shlex.split(re.sub(r"=N\b", "=1", found[2]), comments=True)


COMMANDS = [
    pytest.param(module, arguments, id=f"{page.name}: {shlex.join([module, *arguments])[:100]}")
    for page in PAGES
    for module, arguments in commands(read(page))
]


def test_commands_are_found_in_every_form():
    text = """Run `python -m rlhf.run\nseed=N`.
```sh
pip install . && python -m rlhf.export a b  # why
torchrun --nnodes=2 \\
  -m -- rlhf.run 'data.system_prompt=Be brief'
ray job submit -- python -m rlhf.run -m seed=0,1 > log
```"""
    assert list(commands(text)) == [
        ("rlhf.export", ["a", "b"]),
        ("rlhf.run", ["data.system_prompt=Be brief"]),
        ("rlhf.run", ["-m", "seed=0,1"]),
        ("rlhf.run", ["seed=1"]),
    ]


@pytest.fixture
def big_machine(monkeypatch):
    """In the checkout, with eight GPUs and every extra."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr("rlhf.errors.importlib", SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: name)))


def parsed(main, arguments, monkeypatch):
    """What a command's own parser makes of the arguments. The command goes no further."""
    results = []
    for name in ("parse_args", "parse_intermixed_args"):

        def parse(parser, given, real=getattr(argparse.ArgumentParser, name)):  # noqa: B008
            results.append(real(parser, given))
            raise SystemExit

        monkeypatch.setattr(argparse.ArgumentParser, name, parse)
    with suppress(SystemExit):
        main(arguments)
    return results


@pytest.mark.usefixtures("big_machine")
@pytest.mark.parametrize(("module", "arguments"), COMMANDS)
def test_every_command_is_accepted(module, arguments, monkeypatch, capsys):
    main = importlib.import_module(module).main
    if module == "rlhf.run":
        assert [validate(composition) for composition in plan(arguments)] or capsys.readouterr().out
    elif not arguments:  # only named
        assert callable(main)
    else:
        flags = parsed(main, arguments, monkeypatch)
        assert flags or "--help" in arguments, capsys.readouterr().err
        if module == "rlhf.serve":
            composition = compose_rewards(flags[0].settings)
            composition.check_complete()
            assert validate_rewards(composition)


RECIPES = [
    pytest.param(block, id=page.name)
    for page in PAGES
    for language, block in FENCE.findall(read(page))
    if language == "yaml" and block.startswith("defaults:") and "_target_" not in block
]


@pytest.mark.usefixtures("big_machine")
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_is_accepted(recipe, tmp_path):
    (tmp_path / "recipe.yaml").write_text(recipe, encoding="utf-8")
    (composition,) = plan([f"recipe={tmp_path / 'recipe.yaml'}"])
    assert isinstance(validate(composition), Job)


@cache
def options():
    groups = Groups()
    return {(group, name): read_option(group, name, groups) for group in GROUPS for name in groups.options(group)}


@cache
def defaults():
    lines = [*common_lines(Groups()), *(line for option in options().values() for line in option.lines)]
    return {line.key: line.default for line in lines}


def members(annotation):
    is_union = get_origin(annotation) in (Union, UnionType)
    return [kind for part in get_args(annotation) for kind in members(part)] if is_union else [annotation]


def choices(kind, prefix=""):
    """Each key that takes named values: those, and whether it takes no others."""
    for name, field in kind.model_fields.items():
        kinds = members(field.annotation)
        if words := {str(word) for each in kinds if get_origin(each) is Literal for word in get_args(each)}:
            yield prefix + name, words, all(get_origin(each) is Literal or each is NoneType for each in kinds)
        yield from ((prefix + name, set(each.table), True) for each in field.metadata if isinstance(each, NameIn))
        for each in kinds:
            if isinstance(each, type) and not get_origin(each) and issubclass(each, Settings):
                yield from choices(each, f"{prefix}{name}.")


def choices_of(group, name):
    targets = re.findall(r"_target_: (\S+)", read(Groups().folders[0] / group / f"{name}.yaml"))
    prefix = f"{group}.{name}." if group in LIST_GROUPS else f"{group}."
    return [choice for target in targets for choice in choices(get_class(target), prefix)]


@cache
def allowed():
    words = {"recipe": set(named_recipes(Groups()))}
    for group, name in options():
        words.setdefault(group, {"null"}).add(name)
    for key, some, is_all in [*choices(Job), *(choice for option in options() for choice in choices_of(*option))]:
        if is_all:
            words.setdefault(key, set()).update(some)
    return words


def is_known(key, text):
    group, name, rest = [*key.split(".", 2), "", ""][:3]
    if group in LIST_GROUPS and name and (name.startswith("<") or f"{group}.{name}.kind=" in text):
        return not rest or any(is_known(f"{group}.{kind}.{rest}", "") for kind in Groups().options(group))
    is_open = any(key.startswith(f"{start}.") for start, default in defaults().items() if default == "{}")
    return is_open or any(f"{known}.".startswith(f"{key}.") for known in defaults())


def wrong_settings(text):
    """The algorithms' pages leave out `algorithm.`, as in `kl.coef`. A capital or a path stands for the user's own."""
    sections = {key.partition(".")[0] for key in defaults()} | {"recipe"}
    within = {key.split(".")[1] for key in defaults() if key.startswith("algorithm.") and key.count(".") > 1}
    for named, value in (found for line in code(text) for found in SETTING.findall(line)):
        key = f"algorithm.{named}" if "." in named and named.partition(".")[0] in within else named
        if key.partition(".")[0] not in sections or FILE.fullmatch(key):
            continue
        if key != "recipe" and not is_known(key, text):
            yield named
        elif key in allowed() and re.fullmatch(r"[a-z\d_,\[\]]+", value):
            yield from (f"{named}={word}" for word in re.findall(r"\w+", value) if word not in allowed()[key])


@each_page
def test_every_key_and_named_value_exists(page):
    text = read(page)
    if page.name.startswith("from-"):  # a row's first cell is the other program's
        text = re.sub(r"^\|[^|]*", "", text, flags=re.MULTILINE)
    assert list(wrong_settings(text)) == []


def test_wrong_keys_and_values_are_noticed():
    right = "`kl.coef` `reward.<name>.weight` `generator.options.seed=1` `model.kernels.` `data.jsonl` `recipe=NAME`"
    wrong = ["train.stpes", "kl.beta", "reward.mine.weight", "algorithm=dppo", "algorithm.reduction=mean"]
    assert list(wrong_settings(" ".join([right, *(f"`{setting}`" for setting in wrong)]))) == wrong


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\((?![a-z]+:)([^)]+)\)", SPAN.sub("", FENCE.sub("", read(page)))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


@each_page
def test_every_link_resolves(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_every_page_is_linked_from_another():
    linked = {to for page in PAGES for to, _ in links(page) if to != page.resolve()}
    assert [page.name for page in PAGES if page.parent != ROOT and page.resolve() not in linked] == []


@each_page
def test_every_session_extra_and_script_exists(page):
    text, lines = read(page), "\n".join(code(read(page)))
    tables = re.findall(r"^\| `nox -s` \|.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    sessions = [name for table in tables for row in table.splitlines() for name in SPAN.findall(row.split("|")[1])]
    sessions += " ".join(re.findall(r"nox -s((?: \w+)+)", lines)).split()
    assert set(sessions) <= set(re.findall(r"@nox\.session.*\ndef (\w+)", read(ROOT / "noxfile.py")))
    extras = ",".join(re.findall(r"(?:\.|rlhf-trainer)\[([\w,-]+)\]", lines)).split(",")
    assert set(extras) <= {"", *tomllib.loads(read(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]}
    scripts = re.findall(r"(?<![\w/])(?:benchmarks|docs|examples|tests)/[\w/]+\.\w+", lines)
    assert [script for script in scripts if not (ROOT / script).exists()] == []


def test_troubleshooting_quotes_real_messages():
    """An ellipsis in a quotation stands for a part that varies."""
    trees = (ast.parse(read(path)) for path in ROOT.glob("src/rlhf/**/*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    quotations = re.findall(r'"(.+?)"', SPAN.sub("", FENCE.sub("", read(ROOT / "docs/troubleshooting.md"))))
    assert quotations
    assert [part for quoted in quotations for part in quoted.split("…") if part.strip() not in texts] == []


def test_the_settings_page_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/write_settings.py"))
    assert read(script["PAGE"]) == script["page"](), "Run: python docs/write_settings.py"


@pytest.mark.parametrize("group", GROUPS)
def test_every_key_has_a_description_that_names_its_values(group):
    for name in Groups().options(group):
        said = descriptions({group: name}, Groups())
        lines = [*common_lines(Groups()), *options()[group, name].lines]
        lacking = [line.key for line in lines if line.default is not None and line.key not in said]
        assert lacking == [], f"Add a comment after each, in conf/config.yaml or conf/{group}/{name}.yaml"
        shown = {line.key: f"{line.default} {said[line.key]}" for line in lines if line.comment}
        for key, words, _ in [*choices(Job), *choices_of(group, name)]:
            assert key not in shown or words <= set(re.findall(r"\w+", shown[key])), f"{group}={name}: {key}"


@pytest.mark.parametrize(("algorithm", "meaning"), [("dapo", "discount"), ("simpo", "margin")])
def test_help_describes_a_key_as_the_chosen_option_means_it(algorithm, meaning, capsys):
    plan([f"algorithm={algorithm}", "--help"])
    assert re.search(rf"algorithm\.gamma=\S+ +{meaning}", capsys.readouterr().out)


def test_help_describes_a_users_option_that_starts_from_a_namesake(tmp_path, capsys):
    files = {
        "shared/mine.yaml": "# @package model\nrevision: main\n",
        "model/mine.yaml": "defaults: [/shared/mine, _self_]\npath: here  # our own\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text, encoding="utf-8")
    plan([f"--config-dir={tmp_path}", "model=mine", "data.train=rows.jsonl", "--help"])
    assert re.search(r"model\.path=here +our own", capsys.readouterr().out)
