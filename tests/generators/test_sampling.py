import pytest
import torch

from rlhf.generators.base import SamplingSettings
from rlhf.generators.sampling import sample


def settings(**changes):
    defaults = {"max_new_tokens": 1, "temperature": 1, "top_p": 1, "top_k": None, "stop": [], "eos_token_ids": None}
    return SamplingSettings(**defaults | changes)


def draw(probs, count, position=0, **changes):
    return sample(torch.tensor(probs).log().expand(count, -1), torch.arange(count), position, settings(**changes))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [0.4, 0.05, 0.3, 0.0, 0.25]),
        ({"temperature": 0.5}, [0.5079, 0.0079, 0.2857, 0.0, 0.1984]),
        ({"top_k": 2}, [4 / 7, 0, 3 / 7, 0, 0]),
        ({"top_p": 0.75}, [0.4 / 0.95, 0, 0.3 / 0.95, 0, 0.25 / 0.95]),
        ({"top_p": 0.01}, [1, 0, 0, 0, 0]),
    ],
)
def test_frequencies_follow_the_distribution(changes, expected):
    tokens, _ = draw([0.4, 0.05, 0.3, 0.0, 0.25], 40_000, **changes)
    shares = (tokens.bincount(minlength=5) / len(tokens)).tolist()
    assert shares == pytest.approx(expected, abs=0.01)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


def test_logprobs_are_tempered():
    tokens, logprobs = sample(torch.tensor([[1.0, 0.0]]), torch.tensor([0]), 0, settings(temperature=0.5, top_k=1))
    assert (tokens.item(), logprobs.item()) == (0, pytest.approx(-0.1269, abs=1e-4))


def test_logprobs_ignore_the_cut_so_that_the_trainers_ratio_is_1():
    tokens, logprobs = draw([0.5, 0.3, 0.2], 200, top_p=0.8)
    assert set(tokens.tolist()) == {0, 1}
    torch.testing.assert_close(logprobs.exp(), torch.tensor([0.5, 0.3, 0.2])[tokens])


def test_positions_draw_independently():
    first, second = (draw([0.25] * 4, 20_000, position)[0] for position in (0, 1))
    assert ((first * 4 + second).bincount() / 20_000).tolist() == pytest.approx([1 / 16] * 16, abs=0.01)


def test_rounding_in_the_logits_does_not_tip_a_draw():
    torch.manual_seed(0)
    logits, seeds = torch.randn(2000, 2000), torch.arange(2000)
    nudged = logits + 7e-5 * torch.randn_like(logits)
    assert sample(logits, seeds, 0, settings())[0].equal(sample(nudged, seeds, 0, settings())[0])


@pytest.mark.parametrize("vocabulary", [1, 2, 3, 4, 6, 7, 9, 10, 12, 15])
def test_every_token_is_as_likely_however_the_vocabulary_divides_into_blocks(vocabulary):
    tokens, _ = draw([1 / vocabulary] * vocabulary, 20_000)
    assert (tokens.bincount() / len(tokens)).tolist() == pytest.approx([1 / vocabulary] * vocabulary, abs=0.01)
