import pytest
import torch

from rlhf.objectives.values import value_loss


@pytest.mark.parametrize(
    ("target", "clip", "loss", "slope"), [(1.5, 0.2, 0.32, 0), (1.5, None, 0.125, -0.5), (0, 0.2, 0.5, 1)]
)
def test_value_loss(target, clip, loss, slope):
    value = torch.tensor(1.0, requires_grad=True)
    found, is_clipped = value_loss(value, torch.tensor(0.5), torch.tensor(float(target)), clip)
    found.backward()
    assert (found.item(), value.grad.item(), is_clipped.item()) == (pytest.approx(loss), slope, slope == 0)
