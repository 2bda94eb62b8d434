"""Reads the tests in a row's cell: Python statements, or pairs of a program's input and its right output."""

import ast
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlhf.data.values import as_text, invalid, is_blank, parse_nested
from rlhf.errors import UserError
from rlhf.rewards.code_verifier.runner import COMPARED
from rlhf.rewards.code_verifier.sandbox import Sandbox

_WANTED = 'Python statements, or {"input": text, "output": text}'
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class StatementTest:
    """Statements, such as `assert add(1, 2) == 3`, which must run to their end after the response's code."""

    def __init__(self, source: str, name: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # many data sets have escapes such as "\d"
                tree = ast.parse(source.strip("\r\n"), "test")
                _refuse_if_it_checks_nothing(tree, name)
                self._compiled = compile(_guard_comparisons(tree), "test", "exec", optimize=0)
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UserError(f"{name} isn't valid Python: {error}. Mend or remove the row.") from error

    def failure(self, code: str, sandbox: Sandbox) -> str | None:
        """Returns why the code fails this test, or None if it passes."""
        return sandbox.run(code, statements=self._compiled).error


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
        raise invalid(name, _WANTED, None)
    if isinstance(tests, Mapping) and tests.keys() >= {"inputs", "outputs"}:
        tests = _pair_up(tests, name)
    if not isinstance(tests, list):
        return [_read_test(tests, name)]
    return [_read_test(test, f"{name}, test {number},") for number, test in enumerate(tests, 1)]


def _pair_up(lists: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    inputs, outputs = lists["inputs"], lists["outputs"]
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs) > 0):
        raise UserError(f"{name} needs as many inputs as outputs, in two lists. Mend or remove the row.")
    return [{**lists, "input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]


def _read_test(test: Any, name: str) -> CodeTest:
    if isinstance(test, str) and not is_blank(test):
        return StatementTest(test, name)
    if not isinstance(test, Mapping) or not test.keys() >= {"input", "output"}:
        raise invalid(name, _WANTED, test)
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
    """Refuses statements that all code would pass, or that none could."""
    run = [statement for statement in tree.body if not isinstance(statement, _DEFINITIONS)]
    nodes = [node for statement in run for node in ast.walk(statement)]
    if any(isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare) for statement in run):
        raise UserError(f"{name} compares without assert, so wrong code would pass. Put assert before it.")
    if not any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for node in nodes):
        raise UserError(
            f"{name} asserts and calls nothing, so wrong code would pass. If it defines a function such as check, "
            "add a line that calls it."
        )
    if any(isinstance(node, ast.Call) and ast.unparse(node.func) in ("unittest.main", "pytest.main") for node in nodes):
        raise UserError(f"{name} starts a test runner, whose verdict isn't read. Write the tests as assert statements.")


def _guard_comparisons(tree: ast.Module) -> ast.Module:
    """Passes both sides of each == through the runner's check for objects that equal anything."""

    def guarded(operand: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(COMPARED, ast.Load()), [operand], [])

    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare) and any(isinstance(operator, ast.Eq) for operator in node.ops):
            node.left, node.comparators = guarded(node.left), list(map(guarded, node.comparators))
    return ast.fix_missing_locations(tree)


def _lines(output: str) -> list[str]:
    """Returns an output without the spaces that end its lines, and without blank lines at either end."""
    return "\n".join(line.rstrip() for line in output.split("\n")).strip("\n").split("\n")
