"""Finds the device that a process computes on, and never lets a faulty GPU turn into a run on the CPU."""

import warnings

import torch

from rlhf.errors import UserError


def usable_gpus() -> int:
    """Counts the GPUs that torch can compute on, and raises if there are some that it can only see.

    `device_count` asks NVML, which answers under any driver. `is_available` starts CUDA, which needs a new enough one.
    """
    with warnings.catch_warnings(record=True, action="always") as complaints:
        is_available = torch.cuda.is_available()
    gpus = torch.cuda.device_count()
    if gpus and not is_available:
        cause = str(complaints[0].message).partition("\n")[0] if complaints else "Its driver may be too old."
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        raise UserError(
            f"This machine has {gpus} GPUs, but torch {torch.__version__}, built for {toolkit}, can't use them. "
            f"{cause}\nUpdate the driver, or install a build of torch for the version that nvidia-smi shows. "
            "To run on the CPU all the same, set CUDA_VISIBLE_DEVICES to an empty text."
        )
    return gpus


def describe_device(device: torch.device) -> str:
    """Names the device for the log, and for a CPU says why it is no GPU."""
    if device.type != "cpu":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({'no GPU is visible' if torch.backends.cuda.is_built() else 'this build of torch is for CPUs only'})"
