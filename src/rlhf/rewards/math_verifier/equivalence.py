"""Compares two normalised answers by algebra, with Math-Verify. This can hang, so it runs in the worker process."""

import re
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.core.relational import Relational

from rlhf.rewards.math_verifier.exact import all_match

_RELATIVE_TOLERANCE = 1e-5
# Math-Verify's removal of units would read "4t" as 4, and "8 \text{ cm}, 27 \text{ cm}" as 8.
_WHOLE_BOX = LatexExtractionConfig(
    boxed_match_priority=0, normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)


def equivalent(answer: str, label: str) -> bool:
    """Returns whether the answer says all that the label says, and nothing else."""
    actual, expected = _parse(answer), _parse(label)
    if actual is None or expected is None:
        return answer.replace(" ", "") == label.replace(" ", "")
    try:
        return _equivalent(actual, expected, answer, label)
    except Exception:  # SymPy raises errors of many kinds on nonsense, which is a wrong answer like any other
        return False


def _equivalent(actual: Any, expected: Any, answer: str, label: str) -> bool:
    """Compares what was parsed. The texts tell what parsing loses: "and" from "or", and a set from a list."""
    left, right = _as_range(actual, answer), _as_range(expected, label)
    if left is not None and right is not None:
        return actual.free_symbols == expected.free_symbols and _equal(left, right)
    if left is not None or right is not None:
        left, right = (actual, right) if left is None else (left, expected)
        # Math-Verify would take the list "1, 2" for the open interval between the two.
        return len(_items(left)) == len(_items(right)) and _equal(left, right)
    if _order_matters(actual, expected):
        # A list may stand for a point, but a set in braces has no order.
        return not any(side.startswith(r"\{") for side in (answer, label)) and _equal_in_order(actual, expected)
    return all_match([[_equal(item, other) for other in _items(expected)] for item in _items(actual)])


def _parse(answer: str) -> Any:
    """Returns None if the whole can't be read. By default Math-Verify would go on to read some part of it."""
    forms = parse(rf"\boxed{{{answer}}}", [_WHOLE_BOX], "no_fallback", "first_match", parsing_timeout=None)
    return forms[0] if forms else None


def _as_range(value: Any, text: str) -> Any:
    """Returns the set of numbers that solved inequalities such as "x < 1 or x >= 3" describe, and otherwise None.

    Math-Verify's `allow_set_relation_comp` would solve "x^2 < 4" too, and so pay for repeating the question.
    """
    items = _items(value)
    relations = [part for item in items for part in (item.args if isinstance(item, sympy.And) else [item])]
    if not all(map(_is_solved, relations)) or all(isinstance(part, sympy.Eq) for part in relations):
        return None
    if len(value.free_symbols) != 1:
        return None
    ranges = [item.as_set() for item in items]
    common = sympy.Intersection(*ranges)
    return sympy.Union(*ranges) if re.search(r"\bor\b", text) or common.is_empty else common


def _is_solved(relation: Any) -> bool:
    """Returns whether a relation has a bare unknown on one side and a number on the other."""
    return isinstance(relation, Relational) and any(
        one.is_Symbol and other.is_number for one, other in (relation.args, relation.args[::-1])
    )


def _items(value: Any) -> list[Any]:
    """Returns the items of a list or a set in the order written. Anything else is a list of one."""
    return list(getattr(value, "_unsorted_args", value.args)) if isinstance(value, sympy.FiniteSet) else [value]


def _coordinates(value: Any) -> list[Any] | None:
    """Returns the items of a point. The parser takes the point (1, 2) for an open interval."""
    if isinstance(value, sympy.Eq) and isinstance(value.lhs, sympy.Tuple):
        value = value.rhs
    if isinstance(value, sympy.Interval) and value.is_open and value.measure.is_finite:
        return [value.start, value.end]
    return list(value) if isinstance(value, sympy.Tuple) else None


def _unknowns(value: Any) -> set[str]:
    """Returns the letters that "x = 1, y = 2" gives values to. The roots x_1 and x_2 count as one."""
    return {str(item.lhs).partition("_")[0] for item in _items(value) if isinstance(item, sympy.Eq)}


def _in_order(value: Any) -> list[Any]:
    """Returns the items of a list as written, except that "y = 1, x = 2" gives x first, as a point does."""
    return sorted(_items(value), key=lambda item: str(item.lhs) if isinstance(item, sympy.Eq) else "")


def _order_matters(actual: Any, expected: Any) -> bool:
    """Order matters in a point, and when only one side says which value belongs to which unknown."""
    fewer, more = sorted(len(_unknowns(side)) for side in (actual, expected))
    return (fewer == 0 and more > 1) or any(map(_coordinates, (actual, expected)))


def _equal_in_order(actual: Any, expected: Any) -> bool:
    left, right = (_coordinates(side) or _in_order(side) for side in (actual, expected))
    if len(left) == 1 or len(right) == 1:  # such as "x \in (1, 2)" or "P = (1, 2)"
        return _equal(actual, expected)
    return len(left) == len(right) and all(map(_equal, left, right))


def _equal(actual: Any, expected: Any) -> bool:
    """Returns Math-Verify's verdict, less the cases in which it is known to accept a wrong answer."""
    # Math-Verify would take the line "x + y = 1" for a name and its value, and so accept 1.
    if isinstance(expected, sympy.Eq) and expected.lhs.is_Add and not isinstance(actual, sympy.Eq | sympy.And):
        return False
    if not verify(expected, actual, timeout_seconds=None):
        return False
    return not _far_apart(actual, expected) and not _differ_without_solutions(actual, expected)


def _differ_without_solutions(actual: Any, expected: Any) -> bool:
    """Returns whether two different equations both lack real solutions, which Math-Verify takes for equality."""
    if not all(isinstance(side, sympy.Eq) and isinstance(side.rhs, sympy.Expr) for side in (actual, expected)):
        return False
    left, right = (side.lhs - side.rhs for side in (actual, expected))
    return not sympy.simplify(left / right).is_number and not sympy.solve(right)


def _far_apart(actual: Any, expected: Any) -> bool:
    """Returns whether two numbers differ relatively. Math-Verify's absolute tolerance equates all tiny numbers."""
    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (actual, expected)):
        return False
    # A percentage equals its bare number too.
    if any(side.has(sympy.UnevaluatedExpr) for side in (actual, expected)):
        return False
    actual, expected = (side.doit().evalf(30, chop=False) for side in (actual, expected))
    return bool(abs(actual - expected) > _RELATIVE_TOLERANCE * max(abs(actual), abs(expected)))
