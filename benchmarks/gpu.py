"""Checks and times the GPU path. It needs torch, triton and transformers, but no install and no network.

python benchmarks/gpu.py [PART ...] [--shapes SHAPE ...]
"""

import argparse
import importlib.metadata
import importlib.util
import logging
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

PARTS = ["check", "head", "attention", "update", "rollout"]
SHAPES = ["0.5B", "1.5B", "7B"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES, help="of Qwen2.5")
    parser.add_argument(
        "--peak-tflops", type=float, help="the GPU's dense bf16 rate, if it isn't an A100, H100 or H200"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}. Choose from {', '.join(PARTS)}.")
    if not torch.cuda.is_available():
        sys.exit("There is no GPU: torch.cuda.is_available() is false. Run this on one, with a CUDA build of torch.")
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        sys.exit("This GPU has no bf16, in which everything here is measured. Run this on an Ampere or later.")

    import gpu_checks
    import gpu_kernels
    import gpu_measures
    import gpu_models

    logging.basicConfig(format="%(levelname)s: %(message)s")
    start, parts = time.monotonic(), arguments.parts or PARTS
    packages = [
        p for p in ("torch", "triton", "transformers", "liger_kernel", "flash_attn") if importlib.util.find_spec(p)
    ]
    print(torch.cuda.get_device_name(), *(f"{name} {importlib.metadata.version(name)}" for name in packages), sep=", ")
    peak = gpu_measures.peak_rate(arguments.peak_tflops)
    is_right = "check" not in parts or gpu_checks.check_all()
    timings = {
        "head": gpu_kernels.time_head,
        "attention": gpu_kernels.time_attention,
        "update": gpu_models.time_update,
        "rollout": gpu_models.time_rollout,
    }
    for part in [part for part in timings if part in parts]:
        timings[part](arguments.shapes, peak)
        print(f"  ({time.monotonic() - start:.0f} s so far)")
    print(f"\n{'Done' if is_right else 'A CHECK FAILED. Ended'} after {time.monotonic() - start:.0f} s.")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
