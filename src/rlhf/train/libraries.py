"""Keeps libraries that are installed, but that a run doesn't use, from printing warnings in it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# peft imports bitsandbytes for any adapter, which on some CPUs warns that it lacks an optional 4-bit kernel.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


@contextmanager
def without_importing_deepspeed() -> Iterator[None]:
    """Makes DeepSpeed look uninstalled, unless the run has imported it already.

    `save_pretrained` has accelerate import it, only to see whether it wraps the model. That is slow, and it warns.
    """
    if "deepspeed" in sys.modules:
        yield
        return
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Python's own way to say that a module is absent
    try:
        yield
    finally:
        del sys.modules["deepspeed"]
