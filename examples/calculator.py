"""A tool for maths problems.

python -m rlhf.run model=qwen1_5b environment=tools environment.tools=examples/calculator.py:calculate
"""

import ast
import math
import operator
from collections.abc import Callable

_MOST_BITS = 4096


def _power(base: float, exponent: float) -> float:
    """Exact for whole numbers, but bounded, since ** would work on a power tower for ever."""
    if not (isinstance(base, int) and isinstance(exponent, int) and exponent >= 0):
        return math.pow(base, exponent)
    if (base.bit_length() - 1) * exponent > _MOST_BITS:
        raise OverflowError("the result is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculate(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the operators + - * / // % **, such as (17 + 8) * 1.5
    """
    value = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError(f"{ast.unparse(node)} is no arithmetic")
