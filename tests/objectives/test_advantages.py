import pytest
import torch

from rlhf.objectives.advantages import centred, gae, leave_one_out, standardised, whitened
from rlhf.shares import moments
from support.ranks import one_rank


def test_standardised_uses_the_sample_deviation_plus_a_floor():
    assert standardised([1, 0, 0, 0]) == pytest.approx([0.75 / 0.5001] + [-0.25 / 0.5001] * 3, rel=1e-9)


@pytest.mark.parametrize("reward", [0.35, torch.tensor(0.35).item(), 0.1, 1e9 + 0.1])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exactly_zero(reward, size):
    assert standardised([reward] * size) == [0] * size


def test_a_missing_reward_does_not_shift_the_baseline():
    assert centred([1, None, 0, 1]) == pytest.approx([0.3333, 0, -0.6667, 0.3333], abs=1e-4)
    assert standardised([None, None]) == standardised([None, 3.0]) == [0, 0]


def test_leave_one_out():
    assert leave_one_out([1, 0, 0, 0]) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert leave_one_out([0.35] * 7 + [0])[-1] == pytest.approx(-0.35)
    assert leave_one_out([0.35] * 8) == [0] * 8
    assert leave_one_out([1, None, 0]) == [1, 0, -1]
    assert leave_one_out([None, 3.0]) == [0, 0]


def estimates(rewards, values, **factors):
    return gae(torch.tensor(rewards).double(), torch.tensor(values).double(), **factors).tolist()


def whitened_alone(advantages):
    return whitened(advantages, moments(one_rank(), [advantages]))


def test_gae():
    assert estimates([0, 0, 1], [0.5, 0.6, 0.7], gamma=1, gae_lambda=0.95) == pytest.approx([0.46575, 0.385, 0.3])
    assert estimates([1, 0, 4], [0, 0, 0], gamma=0.5, gae_lambda=1) == [2, 2, 4]
    assert estimates([1, 0, 4], [1, 2, 3], gamma=1, gae_lambda=1) == [4, 2, 1]


def test_whitening_uses_the_sample_deviation_and_leaves_no_residue():
    assert whitened_alone(torch.tensor([1.0, 2, 3, 6])).tolist() == pytest.approx(
        [-0.9258, -0.4629, 0, 1.3887], abs=1e-4
    )
    assert whitened_alone(torch.full((7,), 0.35)).tolist() == [0] * 7
    assert whitened_alone(torch.ones(1)).tolist() == [0]
