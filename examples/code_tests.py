"""Rewards code that passes a row's `tests`. After a failure the model sees the error, and may try again.

python -m rlhf.run model=qwen1_5b data.train=examples/code_tasks.jsonl environment=custom \
    environment.path=examples/code_tests.py:CodeTests environment.max_turns=3

THIS IS NO SANDBOX. The model's code runs as you, with your files and your network, and can fake a pass if it tries. The
limits only stop accidents. Train in a container or a virtual machine that holds nothing of value.
"""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rlhf.agent import Environment, Step, Task

_CODE_BLOCK = re.compile(r"```(?:python|py)?[ \t]*\n(.*?)```", re.DOTALL)
# The mark is written last, so that code which exits before its tests doesn't pass.
_RUNNER = """
import resource, runpy, sys
seconds, megabytes = map(int, sys.argv[1:3])
for limit, most in [("CPU", seconds + 1), ("AS", megabytes << 20), ("FSIZE", 1 << 20), ("CORE", 0)]:
    resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (most, most))
runpy.run_path("tests.py", runpy.run_path("solution.py"))
open(sys.argv[3], "w").close()
"""


class CodeTests(Environment):
    def __init__(self, seconds: int = 5, megabytes: int = 512) -> None:
        self._seconds = seconds
        self._megabytes = megabytes

    def reset(self, task: Task) -> None:
        self._tests: str = task.columns["tests"]

    def step(self, action: str) -> Step:
        blocks = _CODE_BLOCK.findall(action)
        complaint = self._complaint(blocks[-1]) if blocks else "There is no ```python block."
        if complaint is None:
            return Step(reward=1.0, done=True)
        return Step(f"{complaint}\nMend it, and give the whole code again.", reward=0.0)

    def _complaint(self, code: str) -> str | None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as errors:
            Path(folder, "solution.py").write_text(code, encoding="utf-8")
            Path(folder, "tests.py").write_text(self._tests, encoding="utf-8")
            mark = Path(folder, secrets.token_hex())
            command = [sys.executable, "-I", "-c", _RUNNER, str(self._seconds), str(self._megabytes), str(mark)]
            nowhere = subprocess.DEVNULL
            with subprocess.Popen(
                command, cwd=folder, env={}, stdin=nowhere, stdout=nowhere, stderr=errors, start_new_session=True
            ) as process:
                try:
                    process.wait(self._seconds)
                except subprocess.TimeoutExpired:
                    return f"It took longer than {self._seconds} s."
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            errors.seek(0)
            last_lines = errors.read().decode(errors="replace").strip().splitlines()[-3:]
            return None if mark.exists() else "\n".join(last_lines)[-300:] or "It exited before the tests had run."
