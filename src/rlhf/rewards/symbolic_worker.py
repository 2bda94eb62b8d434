"""Compares answers with Math-Verify, from a JSON line of pairs to a line for each. As a process, it can be ended."""

import json
import logging
import signal
import sys
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_RELATIVE_TOLERANCE = 1e-5
_LONGEST_TIMER_SECONDS = 1e8


def _read(answer: str) -> list[Any]:
    forms: list[Any] = parse(rf"\boxed{{{answer}}}", [LatexExtractionConfig()], parsing_timeout=None)
    return forms


def _far_apart(given: Any, wanted: Any) -> bool:
    """Math-Verify's tolerance is absolute, so it takes any two tiny numbers for equal."""
    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (given, wanted)):
        return False
    # A percentage equals its bare number too.
    if any(side.has(sympy.UnevaluatedExpr) for side in (given, wanted)):
        return False
    given, wanted = (side.doit().evalf(30, chop=False) for side in (given, wanted))
    return bool(abs(given - wanted) > _RELATIVE_TOLERANCE * max(abs(given), abs(wanted)))


def equivalent(answer: str, label: str) -> bool:
    given, wanted = _read(answer), _read(label)
    return bool(verify(wanted, given, timeout_seconds=None)) and not _far_apart(given[0], wanted[0])


def serve(timeout_seconds: float) -> None:
    logging.disable()
    equivalent(r"\frac{x}{2}", "x/2")  # the first call builds the parser, which isn't any answer's fault
    print("ready", flush=True)
    # With no handler the alarm ends the process, even within a huge power that holds the GIL.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for line in sys.stdin:
        for answer, label in json.loads(line):
            signal.setitimer(signal.ITIMER_REAL, min(timeout_seconds, _LONGEST_TIMER_SECONDS))
            verdict = equivalent(answer, label)
            signal.setitimer(signal.ITIMER_REAL, 0)
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
