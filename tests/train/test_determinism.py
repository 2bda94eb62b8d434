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
