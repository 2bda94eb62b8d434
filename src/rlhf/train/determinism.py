"""`deterministic=true`: the libraries' reproducible modes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic


@contextmanager
def reproducible(wanted: bool) -> Iterator[None]:
    """torch's switch covers cuDNN and the attention kernels, and raises for an operation that has no such mode.

    A CPU always gets it, short of the raising: it costs next to nothing there, and threads would add in any order.
    """
    if not (wanted or torch.cuda.device_count() == 0) or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    # Nothing here reads memory before writing it, and filling it would commit all of a decoder's cache.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=not wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
