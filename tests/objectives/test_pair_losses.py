import pytest
import torch

from rlhf.objectives.pair_losses import PAIR_LOSSES, PairOptions, PairScores, kto


def loss_named(name, *values, **named):
    options = PairOptions(*values, **named)
    return lambda ratios, rewards, points: PAIR_LOSSES[name].function(PairScores(ratios, rewards, points), options)


def pair(chosen, rejected):
    return torch.tensor([[chosen, rejected]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (loss_named("dpo", 0.1), 0.620957),
        (loss_named("dpo", 0.1, label_smoothing=0.1), 0.635957),
        (loss_named("ipo", 0.1), 12.25),
        (loss_named("rcdpo", 0.1), 0.661298),
        (loss_named("rpo", 0.1), 0.079095),
        (loss_named("rebel", 0.1), 0.7225),
        (loss_named("kto_pair", 0.1), 0.468795),
    ],
)
def test_worked_values_with_a_reference(loss, expected):
    assert loss(pair(1, -0.5), rewards=pair(3, 2), points=pair(0, 1)).item() == pytest.approx(expected, abs=1e-6)


def test_worked_values_without_a_reference():
    given = pair(-1, -1.5), pair(0, 0), pair(0, 0)
    assert loss_named("simpo", 2, gamma=0.5)(*given).item() == pytest.approx(0.474077, abs=1e-6)
    assert 1 + loss_named("orpo", 0.1)(*given).item() == pytest.approx(1.040114, abs=1e-6)


def test_worked_values_of_unpaired_kto():
    losses = kto(pair(1, -0.5), pair(0.2, 0.2), pair(1, 0), 0.1)
    assert losses[0].tolist() == pytest.approx([0.480011, 0.482507], abs=1e-6)


@pytest.mark.parametrize("name", ["dpo", "rcdpo", "rpo", "kto_pair", "orpo"])
@pytest.mark.parametrize("ratios", [(0, -1e4), (-1e4, 0), (0, 0)])
def test_certain_and_impossible_replies_have_finite_gradients(name, ratios):
    ratios = pair(*ratios).requires_grad_()
    loss = loss_named(name, 0.1)(ratios, pair(1e3, 0), pair(0, 0))
    loss.backward()
    assert loss.isfinite().all()
    assert ratios.grad.isfinite().all()
