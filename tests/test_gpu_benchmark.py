import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernels

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_it_fails_without_a_gpu_and_says_so():
    result = subprocess.run([sys.executable, BENCHMARKS / "gpu.py"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("There is no GPU")


def test_it_needs_none_of_our_other_dependencies():
    absent = ["datasets", "hydra", "liger_kernel", "math_verify", "omegaconf", "peft", "pydantic"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import gpu_checks, gpu_kernels, gpu_models"
    result = subprocess.run([sys.executable, "-c", code], cwd=BENCHMARKS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
