import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.kernels

# Bytes of shared memory that a block may have: on an H100, and on the smallest of the GPUs since Ampere.
HOPPER, SMALLEST = 227 * 1024, 99 * 1024


def test_every_configuration_compiles_for_ampere_and_hopper_and_fits_their_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "support.compile_kernels"]
    jobs = [subprocess.Popen([*command, sm], env=environment, stdout=subprocess.PIPE) for sm in ("80", "90")]
    outputs = [job.communicate()[0] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0]
    ampere, hopper = map(json.loads, outputs)
    assert len(ampere) == len(hopper) == 18
    assert max(hopper.values()) <= HOPPER, hopper
    assert max(size for name, size in ampere.items() if not name.startswith("hopper")) <= SMALLEST, ampere
