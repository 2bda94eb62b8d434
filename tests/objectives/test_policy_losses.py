import pytest
import torch

from rlhf.objectives.policy_losses import LossOptions, clipped_loss


@pytest.mark.parametrize(
    ("ratio", "advantage", "high", "loss", "clipped"),
    [(1.5, 1, 0.2, -1.2, True), (1.5, 1, 0.28, -1.28, True), (0.5, -1, 0.2, 0.8, True), (5, -1, 0.2, 5, False)],
)
def test_clipped_loss(ratio, advantage, high, loss, clipped):
    found, is_clipped = clipped_loss(torch.tensor(float(ratio)), torch.tensor(float(advantage)), LossOptions(0.2, high))
    assert (found.item(), is_clipped.item()) == (pytest.approx(loss), clipped)


@pytest.mark.parametrize(("ratio", "advantage", "loss"), [(5, -1, 3), (2, -1, 2), (5, 1, -1.2), (0.5, -1, 0.8)])
def test_the_dual_clip_caps_only_large_ratios_of_negative_advantages(ratio, advantage, loss):
    found, _ = clipped_loss(torch.tensor(float(ratio)), torch.tensor(float(advantage)), LossOptions(dual_clip=3))
    assert found.item() == pytest.approx(loss)
