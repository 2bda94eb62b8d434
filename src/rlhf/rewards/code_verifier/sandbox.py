"""Runs untrusted Python under bubblewrap, with no network, none of the user's files, and limits on what it uses.

The code sees only this Python, its installed packages and the system's libraries, all read-only. `runner.py` is the
script that starts inside, and `seccomp.py` keeps it to one process.
"""

import marshal
import os
import platform
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import IO, NamedTuple

from rlhf.errors import UserError
from rlhf.rewards.code_verifier import runner
from rlhf.rewards.code_verifier.seccomp import ARCHITECTURES, seccomp_filter

_SYSTEM_FILES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
_PYTHON_LIBRARIES = [
    f"{prefix}/{lib}" for prefix in (sys.base_prefix, sys.base_exec_prefix) for lib in ("lib", "lib64")
]
_MAX_OPEN_FILES = 64
_STACK_MB = 256  # for deep recursion, which programming contests allow
# Time is counted on the processor, so that a busy machine fails no test. The clock only ends code that waits.
_CLOCK_SECONDS_PER_CPU_SECOND = 4


@dataclass(frozen=True)
class Limits:
    """What one run of code may use."""

    seconds: int
    memory_mb: int
    output_mb: int


class Statements(NamedTuple):
    """A test's compiled statements, and the names that they use without defining them."""

    compiled: CodeType
    needed: frozenset[str]


@dataclass(frozen=True)
class Outcome:
    """What a run of code printed, and why it failed if it did."""

    output: str
    error: str | None


class Sandbox:
    """Runs each piece of code in a new sandbox. Several threads may call it at once."""

    def __init__(self, key: str, limits: Limits) -> None:
        """Refuses a machine on which the sandbox doesn't work. `key` names the reward's settings in messages."""
        if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
            raise UserError(
                f"{key} runs code only in a sandbox, which needs Linux on x86-64 or ARM64. Train on such a machine, or "
                "have one score the code with reward=remote."
            )
        if (bubblewrap := shutil.which("bwrap")) is None:
            raise UserError(
                f"{key} runs code only in a sandbox, and bwrap isn't on the PATH. Install bubblewrap on every node, "
                "with apt, dnf or conda."
            )
        self._key = key
        self._limits = limits
        self._packages = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        self._packages += site.getsitepackages()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._python = str(Path(sys.executable).resolve())
        self._command = [bubblewrap, *self._isolation_arguments()]
        self._filter = seccomp_filter(platform.machine())
        if error := self.run("import decimal, fractions").error:
            raise UserError(f"{key}: Python doesn't work within the sandbox's limits ({error}). Raise {key}.memory_mb.")

    def _isolation_arguments(self) -> list[str]:
        """Returns bubblewrap's options. Only library folders are shown, since a prefix may be the user's home."""
        arguments = ["--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
        for path in dict.fromkeys([*_SYSTEM_FILES, *_PYTHON_LIBRARIES, *self._packages, self._python]):
            arguments += ["--ro-bind-try", path, path]
        for device in _DEVICES:
            arguments += ["--dev-bind", device, device]
        return [*arguments, "--ro-bind", runner.__file__, "/runner.py", "--chdir", "/"]

    def run(self, code: str, stdin: str = "", statements: Statements | None = None) -> Outcome:
        """Runs the code as a program or, with `statements`, runs those after it and fails unless they reach their end.

        A sandbox that can't start is an error of the run, and is never counted against the code.
        """
        token = b"" if statements is None else secrets.token_bytes()
        job = {"code": code, "statements": statements and tuple(statements), "token": token, "packages": self._packages}
        with ExitStack() as files:

            def holding(content: bytes = b"") -> IO[bytes]:
                file = files.enter_context(tempfile.NamedTemporaryFile())
                file.write(content)
                file.seek(0)
                return file

            streams = holding(stdin.encode()), holding(), holding()
            job_file = holding(marshal.dumps(job | {"limits": self._resource_limits()}))
            status, report = self._start_and_wait(job_file.fileno(), holding(self._filter).fileno(), *streams)
            output, errors = map(_contents, streams[1:])
        last_error = errors.strip().rpartition("\n")[2][:200]
        if not report.startswith(runner.STARTED):
            is_bubblewraps = last_error.startswith("bwrap:")
            raise UserError(
                f"{self._key}: the sandbox didn't start: {last_error or self._describe_exit(status, '')}\n"
                + (
                    "bubblewrap needs user namespaces, which containers and some systems forbid. See docs/rewards.md."
                    if is_bubblewraps
                    else f"Use a Python that needs no libraries but the system's and those in {sys.base_prefix}/lib."
                )
            )
        has_passed = status == 0 and report == runner.STARTED + token
        return Outcome(output, None if has_passed else self._describe_exit(status, last_error))

    def kill_running(self) -> None:
        """Ends the sandboxes that other threads are waiting for."""
        for process in list(self._running):
            _kill(process)

    def _resource_limits(self) -> dict[str, tuple[int, int | None]]:
        """Returns the soft and hard limits that the runner sets. The soft one on time sends SIGXCPU."""
        limits = self._limits
        return {
            "RLIMIT_CPU": (limits.seconds, limits.seconds + 1),
            "RLIMIT_AS": (limits.memory_mb << 20,) * 2,
            "RLIMIT_STACK": (_STACK_MB << 20, None),
            "RLIMIT_FSIZE": (limits.output_mb << 20,) * 2,
            "RLIMIT_NOFILE": (_MAX_OPEN_FILES,) * 2,
            "RLIMIT_CORE": (0, 0),
        }

    def _start_and_wait(
        self, job_fd: int, filter_fd: int, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes]
    ) -> tuple[int, bytes]:
        """Returns bubblewrap's exit status and the runner's report.

        The report goes through a pipe. Code could empty a file, and the sandbox would seem never to have started.
        """
        reading, writing = os.pipe()
        command = [*self._command, "--ro-bind", stdin.name, "/dev/stdin", "--bind", stdout.name, "/dev/stdout"]
        command += ["--remount-ro", "/", "--seccomp", str(filter_fd)]
        command += [self._python, "-S", "-P", "/runner.py", str(job_fd), str(writing)]
        with os.fdopen(reading, "rb") as report, os.fdopen(writing, "wb"):
            process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=_environment(),
                pass_fds=(job_fd, filter_fd, writing),
                start_new_session=True,  # so that Ctrl-C doesn't look like code that failed
            )
            clock = threading.Timer(self._limits.seconds * _CLOCK_SECONDS_PER_CPU_SECOND, _kill, [process])
            self._running.add(process)
            try:
                clock.start()
                status = process.wait()
            finally:
                clock.cancel()
                _kill(process)
                self._running.discard(process)
            os.set_blocking(reading, False)
            return status, report.read() or b""

    def _describe_exit(self, status: int, last_error: str) -> str:
        """Returns why a run failed. A signal to the code adds 128 to the status, and the clock kills bubblewrap."""
        if status in (-signal.SIGKILL, 128 + signal.SIGXCPU):
            return f"took longer than {self._limits.seconds} s"
        if status == 0:
            return "exited before the test had finished"
        if status - 128 in signal.valid_signals():
            return f"was ended by a signal: {signal.strsignal(status - 128)}"
        return last_error or f"exited with status {status}"


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _environment() -> dict[str, str]:
    """Returns all the environment variables of the sandbox. Hashes are seeded so that a verdict can be repeated."""
    return {
        "PYTHONHOME": f"{sys.base_prefix}:{sys.base_exec_prefix}",
        "LD_LIBRARY_PATH": ":".join(_PYTHON_LIBRARIES),  # a Python that was moved finds libpython through /proc
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        # Each thread of NumPy's, and each of glibc's arenas, would take a part of the address space.
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "1",
    }


def _contents(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
