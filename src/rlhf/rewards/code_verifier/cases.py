"""Reads the tests in a row's cell: Python statements, or pairs of a program's input and its right output."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlhf.data.values import as_text, invalid, is_blank, parse_nested
from rlhf.errors import UserError
from rlhf.rewards.code_verifier.runner import COMPARED
from rlhf.rewards.code_verifier.sandbox import Sandbox, Statements

_TEST_FORMS = 'Python statements, or {"input": text, "output": text}'
_TEST_RUNNER = re.compile(r"^(unittest|pytest)\.main$|TextTestRunner")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class StatementTest:
    """Statements, such as `assert add(1, 2) == 3`, which must run to their end after the response's code."""

    def __init__(self, source: str, name: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # many data sets have escapes such as "\d"
                tree = ast.parse(source.strip("\r\n"), "test")
                _refuse_if_it_checks_nothing(tree, name)
                needed = _needed_names(tree)
                self._statements = Statements(compile(_guard_comparisons(tree), "test", "exec", optimize=0), needed)
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UserError(
                f"{name} is neither valid Python nor valid JSON: {error}. Mend or remove the row."
            ) from error

    def failure(self, code: str, sandbox: Sandbox) -> str | None:
        """Returns why the code fails this test, or None if it passes."""
        return sandbox.run(code, statements=self._statements).error


@dataclass(frozen=True)
class InputOutputTest:
    """A program's standard input and what it must print. The right output never enters the sandbox."""

    input: str
    output: str

    def failure(self, code: str, sandbox: Sandbox) -> str | None:
        """Returns why the code fails this test, or None if it passes."""
        outcome = sandbox.run(code, stdin=self.input.replace("\r\n", "\n"))
        if outcome.error is None and _lines(outcome.output) != _lines(self.output):
            return f"printed {outcome.output[:80]!r}, not {self.output[:80]!r}"
        return outcome.error


CodeTest = StatementTest | InputOutputTest


def read_tests(cell: Any, name: str) -> list[CodeTest]:
    """Returns the tests in a cell, which holds one test, a list of them, or the lists `inputs` and `outputs`."""
    if is_blank(tests := parse_nested(cell)):
        raise invalid(name, _TEST_FORMS, None)
    if isinstance(tests, Mapping):
        inputs, outputs = (tests.get(f"{key}s", tests.get(key)) for key in ("input", "output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            tests = [{**tests, **pair} for pair in _pair_up(inputs, outputs, name)]
    if not isinstance(tests, list):
        return [_read_test(tests, name)]
    return [_read_test(test, f"{name}, test {number},") for number, test in enumerate(tests, 1)]


def _pair_up(inputs: list[Any], outputs: list[Any], name: str) -> list[dict[str, Any]]:
    """Pairs two lists, as APPS and CodeContests have them. An item may be a list of its lines."""
    if not len(inputs) == len(outputs) > 0:
        raise UserError(f"{name} has {len(inputs)} inputs and {len(outputs)} outputs. Mend or remove the row.")

    def joined(item: Any) -> Any:
        return "\n".join(item) if isinstance(item, list) and all(isinstance(line, str) for line in item) else item

    return [{"input": joined(given), "output": joined(wanted)} for given, wanted in zip(inputs, outputs, strict=True)]


def _read_test(test: Any, name: str) -> CodeTest:
    if isinstance(test, str) and not is_blank(test):
        return StatementTest(test, name)
    if not isinstance(test, Mapping) or not test.keys() >= {"input", "output"}:
        raise invalid(name, _TEST_FORMS, test)
    if test.get("fn_name") or test.get("testtype") == "functional":  # as APPS and LiveCodeBench mark them
        raise UserError(
            f"{name} gives a function's arguments, but an input goes to a program's standard input. "
            "Write it as a statement: assert f(arguments) == result."
        )
    given, wanted = (
        "" if test[key] == "" else as_text(test[key], f"{name.removesuffix(',')}: {key}") for key in ("input", "output")
    )
    return InputOutputTest(given, wanted)


def _refuse_if_it_checks_nothing(tree: ast.Module, name: str) -> None:
    """Refuses statements that wrong code would pass."""
    nodes = list(_reachable(tree))
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    if any(_TEST_RUNNER.search(function) for function in called):
        raise UserError(f"{name} starts a test runner, whose verdict isn't read. Write the tests as assert statements.")
    if any(isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare) for statement in tree.body):
        raise UserError(f"{name} compares without assert, so wrong code would pass. Put assert before it.")
    if any(isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in nodes):
        raise UserError(f"{name} asserts a tuple, which is always true. Remove the brackets round it.")
    can_fail = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)
    if not (can_fail or any("assert" in function or function == "pytest.raises" for function in called)):
        raise UserError(
            f"{name} reaches no assert, so wrong code would pass. If it defines a function such as check, add a line "
            "that calls it. If it only prepares for other tests, put it at the start of each."
        )


def _reachable(tree: ast.Module) -> Iterator[ast.AST]:
    """Yields the nodes of the top-level statements, and of the functions and classes that those lead to."""
    unused = {statement.name: statement for statement in tree.body if isinstance(statement, _DEFINITIONS)}
    waiting = [statement for statement in tree.body if not isinstance(statement, _DEFINITIONS)]
    while waiting:
        for node in ast.walk(waiting.pop()):
            yield node
            if isinstance(node, ast.Name) and node.id in unused:
                waiting.append(unused.pop(node.id))


def _needed_names(tree: ast.Module) -> frozenset[str]:
    """Returns the names that the statements read and never set, which are built in or must come from the code."""
    nodes = list(ast.walk(tree))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, _DEFINITIONS)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name)) - own


def _guard_comparisons(tree: ast.Module) -> ast.Module:
    """Passes both sides of each `==` and `in` through the runner's check for objects that equal anything."""

    def guarded(operand: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(COMPARED, ast.Load()), [operand], [])

    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare) and any(isinstance(operator, ast.Eq | ast.In) for operator in node.ops):
            node.left, node.comparators = guarded(node.left), list(map(guarded, node.comparators))
    return ast.fix_missing_locations(tree)


def _lines(output: str) -> list[str]:
    """Returns an output without the spaces that end its lines, and without blank lines at either end."""
    return "\n".join(line.rstrip() for line in output.split("\n")).strip("\n").split("\n")
