"""Compares answers with Math-Verify, one JSON line in and one out. It is a process so that it can be ended."""

import faulthandler
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_RELATIVE_TOLERANCE = 1e-5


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
    with Path(os.devnull).open("w") as nowhere:
        for line in sys.stdin:
            # This watchdog is a C thread: unlike a signal handler, it also ends a huge power that holds the GIL.
            faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=nowhere)
            verdict = equivalent(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
