from dataclasses import replace

import pytest

from rlhf.errors import UserError
from rlhf.types import Completion
from support.settings import response


def of_lengths(*lengths):
    """The limit is 20, and a response that reaches it was cut off."""
    completions = [Completion([7] * n, [0.0] * n, "length" if n >= 20 else "eos") for n in lengths]
    return [replace(response(r"\boxed{1}"), completion=completion) for completion in completions]


@pytest.mark.parametrize(
    ("entry", "lengths", "expected"),
    [
        ({"length_penalty": {"buffer_tokens": 8}}, [1, 12, 13, 16, 20, 25], [0, 0, -0.125, -0.5, -1, -1]),
        ({"length_penalty": {"weight": 2}}, [16, 17, 20], [0, -0.5, -2]),
        ({"length_penalty": {"buffer_tokens": 20}}, [5], [-0.25]),
        ({"short_response": {"threshold_tokens": 3}}, [1, 3, 4], [-1, -1, 0]),
        ({"output_length": {}}, [5, 20], [0.25, 1]),
        ({"format": {}, "bad_ending": {"weight": 3}}, [19, 20], [1, -3]),
        ({"format": {}, "bad_ending": {"weight": 0}}, [19, 20], [1, 0]),
    ],
)
def test_worked_values(scored, entry, lengths, expected):
    assert scored(of_lengths(*lengths), **entry).values == expected


@pytest.mark.parametrize(
    "entry", [{"length_penalty": {"buffer_tokens": 21}}, {"short_response": {"threshold_tokens": 20}}]
)
def test_a_rule_must_fit_the_limit(scored, entry):
    with pytest.raises(UserError, match=r"generator\.max_new_tokens=20\. Lower it"):
        scored(of_lengths(1), **entry)


def test_a_run_takes_the_limit_from_its_generator(runner):
    settings = ["reward=length_penalty", "reward.length_penalty.buffer_tokens=4", "train.steps=1"]
    samples = runner.train(*settings, f"generator.eos_token_ids={list(range(10, 24))}".replace(" ", "")).samples()
    by_length = {1: 0, 2: 0, 3: -0.25, 4: -0.5, 5: -0.75, 6: -1}
    assert [sample["reward"] for sample in samples] == [by_length[len(sample["completion_ids"])] for sample in samples]
    assert len({sample["reward"] for sample in samples}) > 1
