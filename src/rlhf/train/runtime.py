"""Process-wide switches that are set for the length of a run: torch's deterministic mode and glibc's allocator."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_MALLOC_RETAINING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# glibc adjusts its thresholds by itself until `mallopt` is first called. These are the values that it ends up with.
_MALLOC_USUAL = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}


@contextmanager
def deterministic_algorithms(is_required: bool) -> Iterator[None]:
    """Has torch use deterministic algorithms, which covers cuDNN and the attention kernels.

    With `is_required` (`deterministic=true`), an operation that has no such algorithm raises. A machine without a GPU
    gets the mode in any case, with a warning in place of that error: there it costs next to nothing, and without it
    threads would add in any order.
    """
    if not (is_required or torch.cuda.device_count() == 0) or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    # Nothing here reads memory before writing it, and filling it would commit all of a decoder's cache.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=not is_required)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def retain_freed_memory(device: torch.device) -> Iterator[None]:
    """Has glibc keep freed memory while a model trains on a CPU, as torch's caching allocator does on a GPU.

    By default large blocks go back to the system, and every micro-batch faults gigabytes of pages in again. A user
    who has set malloc's thresholds keeps them.
    """
    is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if device.type != "cpu" or is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _MALLOC_RETAINING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _MALLOC_USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
