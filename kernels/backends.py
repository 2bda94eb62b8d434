"""The implementations of each kernel, and what each needs. `torch` is the reference, and runs anywhere."""

import importlib.util
import os
import shutil
from dataclasses import dataclass

import torch

from . import c_compiler

REFERENCE = "torch"

# Best first. Liger's head is slower than the reference, since entropy costs it a pass of its own.
PREFERRED = {
    "head": ["triton"],
    "attention": ["flash_attn", "varlen"],
    "layers": ["liger"],
    "decoding": ["triton"],
    "recurrence": ["installed"],
}
PREFERRED_ON_CPU = {"head": ["c"], "attention": ["c"], "layers": ["c", "cpu"], "decoding": ["c"]}

_PACKAGES = {
    "triton": ("triton", "In the checkout: pip install -c constraints.txt -e '.[triton]'"),
    "liger": ("liger_kernel", "In the checkout: pip install -c constraints.txt -e '.[liger]'"),
    "flash_attn": ("flash_attn", "Build it with: pip install flash-attn --no-build-isolation"),
}


@dataclass(frozen=True)
class Kernels:
    """The backend of each part of a model."""

    head: str = REFERENCE
    attention: str = REFERENCE
    layers: str = REFERENCE
    decoding: str = REFERENCE
    recurrence: str = REFERENCE

    def __str__(self) -> str:
        """Names each part's backend. Most models have no recurrent layers, so those are named only with a kernel."""
        return " ".join(f"{part}={backend}" for part, backend in vars(self).items()).removesuffix(" recurrence=torch")


def has_bf16(device: torch.device) -> bool:
    """Tells whether the device is a GPU that computes in bf16 natively."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def dtype_of(precision: str, is_bf16_native: bool) -> torch.dtype:
    """Returns the compute type that a `precision` setting stands for."""
    automatic = torch.bfloat16 if is_bf16_native else torch.float32
    return {"auto": automatic, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def why_unavailable(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why a backend can't run here, as the end of a sentence that starts with its name, or None if it can."""
    if backend == REFERENCE:
        return None
    if backend == "c" and dtype not in c_compiler.DTYPES:
        return "has no fp16 kernel. Choose auto."
    if backend == "c" and not shutil.which(c_compiler.compiler()[0]):
        return "needs a C compiler. Install gcc or clang, or name yours in CC."
    if backend in ("c", "cpu"):
        return None if device.type == "cpu" else "is for CPUs. Choose auto."
    if backend in _PACKAGES and importlib.util.find_spec(_PACKAGES[backend][0]) is None:
        return "needs {}. {}".format(*_PACKAGES[backend])
    is_flash = backend in PREFERRED["attention"]
    if device.type != "cuda":
        return None if os.environ.get("TRITON_INTERPRET") == "1" and not is_flash else "needs a GPU. Choose auto."
    if is_flash and dtype == torch.float32:
        return "has no fp32 kernel. Choose auto, or strategy.precision=bf16."
    return None
