import pytest
import torch

from rlhf.objectives.policy_gradient import clipped_loss, k3


@pytest.mark.parametrize(("reference_minus_policy", "expected"), [(0.5, 0.1487), (-0.5, 0.106531), (0.0, 0.0)])
def test_k3(reference_minus_policy, expected):
    assert k3(torch.tensor(-1.0), torch.tensor(reference_minus_policy - 1)).item() == pytest.approx(expected, abs=1e-4)


def test_k3_and_its_gradient_stay_finite():
    logprobs = torch.tensor([-100.0, 0.0], requires_grad=True)
    kl = k3(logprobs, torch.tensor([0.0, -100.0]))
    kl.sum().backward()
    assert kl.isfinite().all()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("ratio", "advantage", "high", "loss", "clipped"),
    [(1.5, 1, 0.2, -1.2, True), (1.5, 1, 0.28, -1.28, True), (0.5, -1, 0.2, 0.8, True), (5, -1, 0.2, 5, False)],
)
def test_clipped_loss(ratio, advantage, high, loss, clipped):
    found, is_clipped = clipped_loss(torch.tensor(float(ratio)), torch.tensor(float(advantage)), 0.2, high)
    assert (found.item(), is_clipped.item()) == (pytest.approx(loss), clipped)
