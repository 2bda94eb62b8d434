"""Compiles the CPU kernels in `c/` for this machine's processor, and runs them on torch's threads.

A kernel is a C function `name(begin, end, arguments)` that does the tasks from `begin` to `end`. No two tasks write to
the same place, so a result never depends on timing. `arguments` points to a struct in which every
field is a pointer, an int64 or a double. Nothing checks it, so callers must see to their tensors' types and strides.
"""

import ctypes
import hashlib
import os
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf.cache_folder import default_cache_folder

DTYPES = (torch.float32, torch.bfloat16)

# Sums may be reordered, or they couldn't be vectorised. Unlike under -ffast-math, NaNs and infinities are kept.
_FLAGS = "-O3 -march=native -fassociative-math -fno-signed-zeros -fno-trapping-math -fno-math-errno"
_ELEMENTS_A_THREAD = 1 << 14  # fewer aren't worth waking a thread for

_Listener = Callable[[Callable[[], object], object], None]
_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)


class CompilerError(RuntimeError):
    """The C kernels can't be built or loaded on this machine."""


def compiler() -> list[str]:
    """Returns the command of the C compiler. As `make` does, it takes $CC for a program and its options."""
    return os.environ.get("CC", "").split() or ["cc"]


def _run_compiler(arguments: list[str]) -> bytes:
    wide = ["-mprefer-vector-width=512"] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []
    done = subprocess.run([*compiler(), *_FLAGS.split(), *wide, *arguments], capture_output=True)
    if done.returncode:
        raise OSError(f"{compiler()[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())[:300]}")
    return done.stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _compiled(arguments: list[str]) -> Path:
    """Returns the library that these arguments make, from the cache on disk if it is there."""
    # The preprocessor's output names the compiler's version and the processor's instructions, so machines that
    # share a home folder never run each other's code.
    key = _digest(_run_compiler([*arguments, "-E", "-P", "-dD"]) + _FLAGS.encode())
    folder = default_cache_folder().absolute() / "kernels"
    for path in folder.glob(f"{key}-*.so"):
        if path.stem.endswith(_digest(path.read_bytes())):  # loading a damaged one would kill the process
            return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        _run_compiler([*arguments, "-shared", "-fPIC", "-o", str(new := Path(scratch, "new.so")), "-lm"])
        return new.replace(folder / f"{key}-{_digest(new.read_bytes())}.so")


@cache
def _library(source: str, constants: tuple[tuple[str, int], ...]) -> ctypes.CDLL:
    arguments = [str(Path(__file__).with_name("c") / source), *(f"-D{name}={value}" for name, value in constants)]
    try:
        return ctypes.CDLL(str(_compiled(arguments)))
    except OSError as error:
        raise CompilerError(
            f"The C kernels can't be built ({error}). Name a working compiler in CC and a writable folder in "
            "RLHF_CACHE_DIR, or set the keys of model.kernels to torch."
        ) from error


class Kernel:
    """One C function, compiled for tensors of `dtype` and with `constants` as macros."""

    def __init__(self, source: str, name: str, dtype: torch.dtype, **constants: int) -> None:
        if dtype not in DTYPES:
            raise NotImplementedError(f"it has no kernel for {dtype}")
        self._function = _library(source, (("BF16", int(dtype == torch.bfloat16)), *constants.items()))[name]
        self._parallel_for = ctypes.CDLL(torch._C.__file__)["torch_parallel_for"]  # of torch's stable C interface
        self._parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]

    def __call__(self, tasks: int, elements: int, fields: Sequence[Any]) -> None:
        """Runs the tasks, each of which reads about so many elements, with the struct's fields. None is null."""
        layout = "".join(["d" if type(each) is float else "q" for each in fields])
        values = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in fields]
        grain = _ELEMENTS_A_THREAD // (elements or 1)
        launch = partial(self._parallel_for, 0, tasks, grain, self._function, struct.pack(layout, *values))
        launch()
        if listener := _listener.get():
            listener(launch, fields)


kernel = cache(Kernel)  # callers ask for their kernel at every launch


@contextmanager
def reporting_launches(listener: _Listener) -> Iterator[None]:
    """Gives `listener` each launch in the block: a call that repeats it, and the fields that must then be alive."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
