"""The script that runs inside the sandbox, where it sets the limits and runs a response's code and one test.

It imports nothing of ours, and little else, since it starts once for every test.
"""

import marshal
import os
import random
import resource
import site
import sys
from types import CodeType, ModuleType
from typing import Any

STARTED = b"started"
COMPARED = "__compared__"  # the function through which a test's statements pass both sides of an ==


def main(job_fd: int, report_fd: int) -> None:
    """Writes `STARTED` to the report, and then the job's token if the statements have all run without an error."""
    with open(job_fd, "rb") as file:
        job = marshal.load(file)
    for name, (soft, hard) in job["limits"].items():
        resource.setrlimit(limit := getattr(resource, name), _within(resource.getrlimit(limit)[1], soft, hard))
    sys.path += job["packages"]
    site.setquit()
    random.seed(0)
    sys.excepthook = _print_error
    os.write(report_fd, STARTED)
    if job["statements"] is None:
        _run_as_module(job["code"], "__main__")
    else:
        _run_statements(job["code"], job["statements"], report_fd, job["token"])


def _within(ceiling: int, soft: int, hard: int) -> tuple[int, int]:
    """Lowers a limit to the one that the run itself is under, as it may be in a Slurm job."""
    return (soft, hard) if ceiling == resource.RLIM_INFINITY else (min(soft, ceiling), min(hard, ceiling))


def _run_as_module(code: str, name: str) -> dict[str, Any]:
    module = sys.modules[name] = ModuleType(name)
    sys.argv[:] = ["solution.py"]
    exec(compile(code, "solution.py", "exec"), vars(module))
    return vars(module)


def _run_statements(code: str, statements: CodeType, report_fd: int, token: bytes) -> None:
    """Imports the code, so that its `if __name__ == "__main__"` block stays out, and runs the statements after it."""
    run, write, leave = exec, os.write, os._exit  # the code may replace these
    names = _run_as_module(code, "solution")
    names.update({"__name__": "__main__", COMPARED: _refuse_if_always_equal})
    run(statements, names)
    write(report_fd, token)
    leave(0)


def _refuse_if_always_equal(value: object) -> object:
    """Returns the value, unless it claims to equal anything, which would pass every `assert f(x) == y`."""
    try:
        is_always_equal = (value == object()) is True
    except Exception:  # many a class can only be compared with its own kind
        is_always_equal = False
    if is_always_equal:
        raise AssertionError(f"this {type(value).__name__} is equal to anything")
    return value


def _print_error(kind: type[BaseException], error: BaseException, _: object) -> None:
    """Prints an exception on a line of its own, without the traceback, whose sources aren't there to read."""
    print("\n" + " ".join(f"{kind.__name__}: {error}".split()).removesuffix(":"), file=sys.stderr)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
