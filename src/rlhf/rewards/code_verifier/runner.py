"""The script that runs inside the sandbox, where it sets the limits and runs a response's code and one test.

It imports nothing of ours, and little else, since it starts once for every test.
"""

import builtins
import marshal
import os
import random
import resource
import site
import sys
from types import ModuleType
from typing import Any

STARTED = b"started"
COMPARED = "__compared__"  # the function through which a test's statements pass both sides of `==` and `in`


def main(job_fd: int, report_fd: int) -> None:
    """Writes `STARTED` to the report, and then the job's token if the statements have all run without an error."""
    with open(job_fd, "rb") as file:
        job = marshal.load(file)
    for name, (soft, hard) in job["limits"].items():
        _set_limit(getattr(resource, name), soft, hard)
    sys.path += job["packages"]
    site.setquit()
    random.seed(0)
    sys.set_int_max_str_digits(0)
    sys.excepthook = _print_error
    os.write(report_fd, STARTED)
    if job["statements"] is None:
        _run_as_module(job["code"], "__main__")
        return
    run, write, leave, original_builtins = exec, os.write, os._exit, dict(vars(builtins))  # the code may replace these
    statements, needed = job["statements"]
    # The code is imported, so that its `if __name__ == "__main__"` block stays out.
    names = _names_for_test(_run_as_module(job["code"], "solution"), needed, original_builtins)
    run(statements, names)
    write(report_fd, job["token"])
    leave(0)


def _set_limit(limit: int, soft: int, hard: int | None) -> None:
    """Sets a limit, though never above the one that the run itself is under. A `hard` of None leaves that one."""
    ceiling = resource.getrlimit(limit)[1]
    if ceiling != resource.RLIM_INFINITY:
        soft, hard = min(soft, ceiling), min(ceiling if hard is None else hard, ceiling)
    resource.setrlimit(limit, (soft, ceiling if hard is None else hard))


def _run_as_module(code: str, name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = "solution.py"
    sys.argv[:] = [module.__file__]
    exec(compile(code, module.__file__, "exec"), vars(module))
    return vars(module)


def _names_for_test(defined: dict[str, Any], needed: frozenset[str], built_in: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the code's names, so that the test's own, such as `check`, replace none of the code's.

    The code can't redefine `abs` or `set` for the test. Its built-in names count only if the test needs no other
    function of the code's, as when the task is to write one called `sum`.
    """
    needs_other_names = any(name not in built_in and callable(defined.get(name)) for name in needed)
    names = {name: value for name, value in defined.items() if not (needs_other_names and name in built_in)}
    return names | {"__name__": "__main__", "__builtins__": built_in, COMPARED: _refuse_if_always_equal}


def _refuse_if_always_equal(value: object) -> object:
    """Returns the value, unless it or an item in it equals anything, which would pass every `assert f(x) == y`."""
    waiting, seen = [value], set()
    while waiting:
        if type(item := waiting.pop()) in (int, float, str) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, list | tuple | dict):
            waiting += item.values() if isinstance(item, dict) else item
        try:
            is_always_equal = bool(item == object())
        except Exception:  # many a class can only be compared with its own kind
            continue
        if is_always_equal:
            raise AssertionError(f"this {type(item).__name__} is equal to anything")
    return value


def _print_error(kind: type[BaseException], error: BaseException, _: object) -> None:
    """Prints an exception on a line of its own, without the traceback, whose sources aren't there to read."""
    print("\n" + " ".join(f"{kind.__name__}: {error}".split()).removesuffix(":"), file=sys.stderr)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
