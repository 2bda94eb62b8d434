import torch

from support.layouts import layouts

CHECKING_REWARD = """
import os, torch
def score(completions):
    assert torch.are_deterministic_algorithms_enabled() and os.environ["CUBLAS_WORKSPACE_CONFIG"]
    return [sum(map(str.isdigit, text)) / 6 for text in completions]
"""


@layouts("single", "fsdp context", "zero3")
def test_every_rank_trains_in_the_reproducible_modes(runner, layout):
    runner.set_reward(CHECKING_REWARD)
    first, second = (runner.launch("deterministic=true", *layout, name=name) for name in "ab")
    first.assert_same_run(second)


def test_the_modes_end_with_the_job(runner):
    runner.train("deterministic=true")
    assert not torch.are_deterministic_algorithms_enabled()
