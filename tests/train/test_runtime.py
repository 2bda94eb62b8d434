import os
import platform
import subprocess
import sys

import pytest
import torch

from support import tiny
from support.layouts import layouts

CHECKING_REWARD = """
import os, torch
def score(completions):
    assert torch.are_deterministic_algorithms_enabled() and os.environ["CUBLAS_WORKSPACE_CONFIG"]
    assert not torch.is_deterministic_algorithms_warn_only_enabled()
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""

# In a process of its own, whose heap has no room to spare.
HELD = """
import pathlib, torch
from rlhf.train.runtime import retain_freed_memory

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096

def is_held_after_use():
    b"x" * 200_000_000
    return resident() - start > 150_000_000

start = resident()
with retain_freed_memory(torch.device("cpu")):
    print(is_held_after_use())
print(is_held_after_use())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
@pytest.mark.parametrize(
    ("own", "expected"), [({}, "True False"), ({"MALLOC_MMAP_THRESHOLD_": "65536"}, "False False")]
)
def test_freed_memory_is_kept_until_the_end_unless_the_user_has_tuned_malloc(own, expected):
    done = subprocess.run([sys.executable, "-c", HELD], capture_output=True, text=True, env=os.environ | own)
    assert done.stdout.split() == expected.split(), done.stderr


@layouts("single", "fsdp context", "zero3")
def test_every_rank_trains_in_the_reproducible_modes(runner, layout):
    runner.set_reward(CHECKING_REWARD)
    first, second = (runner.launch("deterministic=true", *layout, name=name) for name in "ab")
    first.assert_same_run(second)


def test_a_cpu_repeats_itself_on_several_threads_without_being_asked(runner):
    """Threads add the gradients of a prompt's last token, which every response uses, in any order."""
    folder = tiny.save("llama", runner.path / "start", hidden_size=512, num_hidden_layers=1)
    settings = [f"model.path={folder}", "train.steps=8", "algorithm.group_size=64", "train.batch_size=1"]
    two_threads = "import torch; torch.set_num_threads(2)"
    first, second = (runner.launch(*settings, name=name, before=two_threads) for name in "ab")
    first.assert_same_run(second)


def test_the_modes_end_with_the_job(runner):
    runner.train("deterministic=true")
    assert not torch.are_deterministic_algorithms_enabled()
