import pytest
import torch

from rlhf.models.packing import pack
from rlhf.objectives.reward_modeling import RANKING_LOSSES, BinaryClassification, PairwiseRanking
from rlhf.types import Branch, Group, TokenScores


def sums(objective, branches, values):
    scores = TokenScores(None, None, torch.tensor(values))
    found = objective(lambda *_: scores, pack([Group([1], branches)], torch.device("cpu")))
    return {name: total.value.item() for name, total in found.items()}


@pytest.mark.parametrize(
    ("objective", "own_margin", "expected"),
    [
        (PairwiseRanking(RANKING_LOSSES["bradley_terry"]), {}, 0.201413),
        (PairwiseRanking(RANKING_LOSSES["bradley_terry"], margin=0.5), {}, 0.313262),
        (PairwiseRanking(RANKING_LOSSES["bradley_terry"], margin=9), {"margin": 0.5}, 0.313262),
        (PairwiseRanking(RANKING_LOSSES["log_exp"]), {}, 0.201413),
        (PairwiseRanking(RANKING_LOSSES["eurus"]), {}, 0.988752),
        (PairwiseRanking(RANKING_LOSSES["bradley_terry"], centre_coef=0.1), {}, 0.226413),
    ],
)
def test_worked_values_of_a_pair(objective, own_margin, expected):
    found = sums(objective, [Branch([0], numbers=own_margin), Branch([0])], [1.0, -0.5])
    assert found["loss"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("label", "expected"), [(1, 0.126928), (0.75, 0.626928)])
def test_worked_values_of_a_step_whose_logits_are_2_and_0(label, expected):
    assert sums(BinaryClassification(), [Branch([0], labels=[label])], [2.0])["loss"] == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize(
    ("scores", "labels", "is_found"),
    [([1, -1, 1], [1, 0, 0], 1), ([1, 1, -1], [1, 0, 0], 0), ([1, 1, 1], [1, 1, 1], 1), ([1, 1, -1], [1, 1, 1], 0)],
)
def test_only_the_first_mistake_needs_finding(scores, labels, is_found):
    found = sums(BinaryClassification(finds_mistakes=True), [Branch([0] * 3, labels=labels)], list(map(float, scores)))
    assert found["first_mistake_accuracy"] == is_found
