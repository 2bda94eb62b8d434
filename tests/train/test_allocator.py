import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")

# In a process of its own, whose heap has no room to spare.
HELD = """
import pathlib, torch
from rlhf.train.allocator import keeping_memory

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096

def is_held_after_use():
    b"x" * 200_000_000
    return resident() - start > 150_000_000

start = resident()
with keeping_memory(torch.device("cpu")):
    print(is_held_after_use())
print(is_held_after_use())
"""


@pytest.mark.parametrize(
    ("own", "expected"), [({}, "True False"), ({"MALLOC_MMAP_THRESHOLD_": "65536"}, "False False")]
)
def test_freed_memory_is_kept_until_the_end_unless_the_user_has_tuned_malloc(own, expected):
    done = subprocess.run([sys.executable, "-c", HELD], capture_output=True, text=True, env=os.environ | own)
    assert done.stdout.split() == expected.split(), done.stderr
