import pytest

from rlhf.algorithms.kl import KLController, KLSettings
from rlhf.types import Branch, Group
from support.ranks import one_rank

STEP = [Group([1], [Branch([2])] * 256)]


def coefs_after(kls, **settings):
    controller, coefs = KLController(KLSettings(coef=0.01, target=0.2, horizon=12800, **settings), one_rank()), []
    for kl in kls:
        before = controller.coef()
        assert controller.on_step_end(STEP, {"kl": kl}) == {"kl_coef": before}
        coefs.append(controller.coef())
    return coefs


def test_adaptive():
    expected = [0.01004, 0.01004 * (1 - 0.05 * 0.02), 0.01004 * (1 - 0.05 * 0.02)]
    assert coefs_after([0.4, 0.19, float("nan")], controller="adaptive") == pytest.approx(expected, rel=1e-6)


def test_pid_takes_adams_steps_and_only_ball_stops_at_zero():
    gradients = [0.1 * 0.02, 0.2 * 0.02]
    mean, square = (
        (0.9 * 0.1 * gradients[0] + 0.1 * gradients[1]),
        (0.999e-3 * gradients[0] ** 2 + 1e-3 * gradients[1] ** 2),
    )
    second = 0.002 - 0.008 * (mean / (1 - 0.9**2)) / (square / (1 - 0.999**2)) ** 0.5
    assert coefs_after([0.1, 0.0], controller="pid", lr=0.008) == pytest.approx([0.002, second], rel=1e-4)
    assert coefs_after([0.1, 0.0], controller="ball", lr=0.008) == pytest.approx([0.002, 0], rel=1e-4)
    assert second < 0
