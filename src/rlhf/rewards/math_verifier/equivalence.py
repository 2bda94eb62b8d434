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
    given, wanted = _parse(answer), _parse(label)
    if given is None or wanted is None:
        return answer.replace(" ", "") == label.replace(" ", "")
    try:
        return _equivalent(given, wanted, answer, label)
    except Exception:  # SymPy raises errors of many kinds on nonsense, which is a wrong answer like any other
        return False


def _equivalent(given: Any, wanted: Any, answer: str, label: str) -> bool:
    """Compares what was parsed. The texts tell what parsing loses: "and" from "or", and a set from a list."""
    ours, theirs = _as_range(given, answer), _as_range(wanted, label)
    if ours is not None and theirs is not None:
        return given.free_symbols == wanted.free_symbols and _equal(ours, theirs)
    if ours is not None or theirs is not None:
        ours, theirs = (given, theirs) if ours is None else (ours, wanted)
        # Math-Verify would take the list "1, 2" for the open interval between the two.
        return len(_items(ours)) == len(_items(theirs)) and _equal(ours, theirs)
    if _order_matters(given, wanted):
        # A list may stand for a point, but a set in braces has no order.
        return not any(side.startswith(r"\{") for side in (answer, label)) and _equal_in_order(given, wanted)
    return all_match([[_equal(item, other) for other in _items(wanted)] for item in _items(given)])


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


def _order_matters(given: Any, wanted: Any) -> bool:
    """Order matters in a point, and when only one side says which value belongs to which unknown."""
    fewer, more = sorted(len(_unknowns(side)) for side in (given, wanted))
    return (fewer == 0 and more > 1) or any(map(_coordinates, (given, wanted)))


def _equal_in_order(given: Any, wanted: Any) -> bool:
    ours, theirs = (_coordinates(side) or _in_order(side) for side in (given, wanted))
    if len(ours) == 1 or len(theirs) == 1:  # such as "x \in (1, 2)" or "P = (1, 2)"
        return _equal(given, wanted)
    return len(ours) == len(theirs) and all(map(_equal, ours, theirs))


def _equal(given: Any, wanted: Any) -> bool:
    # Math-Verify would take the line "x + y = 1" for a name and its value, and so accept 1.
    if isinstance(wanted, sympy.Eq) and wanted.lhs.is_Add and not isinstance(given, sympy.Eq | sympy.And):
        return False
    if not verify(wanted, given, timeout_seconds=None):
        return False
    return not _far_apart(given, wanted) and not _differ_without_solutions(given, wanted)


def _differ_without_solutions(given: Any, wanted: Any) -> bool:
    """Math-Verify compares two equations by their real solutions, so it takes any two that have none for equal."""
    if not all(isinstance(side, sympy.Eq) and isinstance(side.rhs, sympy.Expr) for side in (given, wanted)):
        return False
    ours, theirs = (side.lhs - side.rhs for side in (given, wanted))
    return not sympy.simplify(ours / theirs).is_number and not sympy.solve(theirs)


def _far_apart(given: Any, wanted: Any) -> bool:
    """Math-Verify's tolerance is absolute, so it takes any two tiny numbers for equal."""
    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (given, wanted)):
        return False
    # A percentage equals its bare number too.
    if any(side.has(sympy.UnevaluatedExpr) for side in (given, wanted)):
        return False
    given, wanted = (side.doit().evalf(30, chop=False) for side in (given, wanted))
    return bool(abs(given - wanted) > _RELATIVE_TOLERANCE * max(abs(given), abs(wanted)))
