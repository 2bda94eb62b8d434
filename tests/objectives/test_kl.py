import pytest
import torch

from rlhf.objectives.kl import ESTIMATORS


@pytest.mark.parametrize(
    ("name", "policy_minus_reference", "expected"),
    [
        ("k1", 0.5, 0.5),
        ("k2", 0.5, 0.125),
        ("k3", 0.5, 0.106531),
        ("k3", -0.5, 0.148721),
        ("k3_offpolicy", 0.5, 0.393469),
    ],
)
def test_worked_values(name, policy_minus_reference, expected):
    found = ESTIMATORS[name](torch.tensor(policy_minus_reference - 1), torch.tensor(-1.0))
    assert found.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_values_and_gradients_stay_finite(name):
    logprobs = torch.tensor([-100.0, 0.0, -1.0], requires_grad=True)
    kl = ESTIMATORS[name](logprobs, torch.tensor([0.0, -100.0, -1.0]))
    kl.sum().backward()
    assert kl.isfinite().all()
    assert kl[2] == 0
    assert logprobs.grad.isfinite().all()
