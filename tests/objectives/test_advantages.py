import pytest
import torch

from rlhf.objectives.advantages import centred, standardised


def test_standardised_uses_the_sample_deviation_plus_a_floor():
    assert standardised([1, 0, 0, 0]) == pytest.approx([0.75 / 0.5001] + [-0.25 / 0.5001] * 3, rel=1e-9)


@pytest.mark.parametrize("reward", [0.35, torch.tensor(0.35).item(), 0.1, 1e9 + 0.1])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exactly_zero(reward, size):
    assert standardised([reward] * size) == [0] * size


def test_a_missing_reward_does_not_shift_the_baseline():
    assert centred([1, None, 0, 1]) == pytest.approx([0.3333, 0, -0.6667, 0.3333], abs=1e-4)
    assert standardised([None, None]) == standardised([None, 3.0]) == [0, 0]
