"""`algorithm.advantage` and `algorithm.loss` of the user's own."""

import statistics
from pathlib import Path

import pytest

from support.layouts import UNEVEN, layouts
from support.replay import ADAM

EXAMPLES = Path(__file__).parents[2] / "examples"
MINE = """
import torch

def standardised(rewards): return (rewards - rewards.mean()) / (rewards.std() + 1e-4)

def ppo(logprobs, old_logprobs, advantages, clip_low, clip_high):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)

def facts(rewards, token_ids, columns, reward_parts):
    return torch.tensor([float(ids.sum()) for ids in token_ids]) + 1000 * columns["answer"] + reward_parts["function"]

def token_facts(logprobs, old_logprobs, advantages, token_ids, columns, reward_parts, reward):
    return 0 * logprobs + token_ids + 1000 * columns["answer"] + reward_parts["function"] + reward

def regularised(logprobs, old_logprobs, advantages, entropy, reference_logprobs):
    gap = reference_logprobs - logprobs
    return -(logprobs - old_logprobs).exp() * advantages + 0.2 * (gap.exp() - gap - 1) - 0.1 * entropy

def positions(rewards): return torch.arange(1.0, 1 + len(rewards))
def undefined(rewards): return rewards * float("nan")
def summed(logprobs, old_logprobs, advantages): return logprobs.sum()
def detached(logprobs, old_logprobs, advantages): return old_logprobs
def misspelt(rewards, token_id): return rewards
def fails_later(rewards, calls=[]):
    calls.append(None)
    assert len(calls) < 3 or torch.distributed.get_rank() == 0
    return rewards
def broken(rewards): return 1 / 0
"""


@pytest.fixture
def own(runner):
    (runner.path / "mine.py").write_text(MINE)
    return lambda key, name: f"algorithm.{key}={runner.path}/mine.py:{name}"


def assert_same_weights(run, other):
    for ours, theirs in zip(run.steps(), other.steps(), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
    for name, weight in other.weights().items():
        assert (run.weights()[name] - weight).abs().max() < 1e-5


@layouts("single", "fsdp")
def test_functions_that_restate_ours_give_our_weights(runner, own, layout):
    settings = [*UNEVEN, "algorithm.mini_batches=2", "algorithm.clip_high=0.05", "algorithm.kl.coef=0.1"]
    ours = runner.train(*settings, name="ours")
    train = runner.train if layout == ["strategy=single"] else runner.launch
    assert_same_weights(train(*settings, *layout, own("advantage", "standardised"), own("loss", "ppo")), ours)
    assert any(line["clip_fraction"] for line in ours.steps())


def test_an_advantage_gets_what_it_names(runner, own):
    for line in runner.train(own("advantage", "facts"), "reward.function.weight=3").samples():
        expected = sum(line["completion_ids"]) + 1000 * line["label"] + line["reward/function"]
        assert line["advantage"] == pytest.approx(expected)


def test_a_loss_gets_what_it_names_even_where_the_advantage_is_0(runner, own):
    runner.set_reward("def score(completions): return [0.5] * len(completions)")
    run = runner.train(own("loss", "token_facts"), "reward.function.weight=3", "train.steps=1")
    losses = [token + 1000 * line["label"] + 0.5 + 1.5 for line in run.samples() for token in line["completion_ids"]]
    assert run.steps()[0]["loss"] == pytest.approx(statistics.mean(losses))


def test_the_entropy_and_the_reference_are_those_of_our_own_terms(runner, own):
    ours = runner.train(*ADAM, "algorithm.kl.coef=0.3", "algorithm.entropy_coef=0.1", name="ours")
    assert_same_weights(runner.train(*ADAM, "algorithm.kl.coef=0.1", own("loss", "regularised")), ours)


def test_a_response_without_a_reward_is_not_shown_and_gets_0(runner, own):
    runner.set_reward("def score(completions): return [None if n % 4 == 1 else 1 for n in range(len(completions))]")
    samples = runner.train(own("advantage", "positions"), "train.steps=1").samples()
    assert [line["advantage"] for line in samples] == [1, 0, 2, 3] * 4


@pytest.mark.parametrize(
    ("key", "name", "words"),
    [
        ("advantage", "undefined", "Return finite numbers"),
        ("advantage", "misspelt", "Did you mean token_ids?"),
        ("advantage", "broken", "ZeroDivisionError"),
        ("advantage", "absent", "has no function absent"),
        ("loss", "summed", "a number for each token"),
        ("loss", "detached", "without a gradient"),
        ("loss", "regularised", "It needs algorithm.kl.coef above 0."),
    ],
)
def test_a_mistake_is_named(runner, own, key, name, words):
    message = runner.error(own(key, name))
    assert f"algorithm.{key}" in message
    assert words in message


@layouts("ddp")
def test_an_advantage_that_fails_on_one_rank_loses_no_step(runner, own, layout):
    launch = runner.start(own("advantage", "fails_later"), *layout)
    assert launch.wait() == 1
    assert runner.folder().checkpoints() == ["step-1"]


def test_the_examples_do_what_they_say(runner):
    median = runner.train(f"algorithm.advantage={EXAMPLES}/median_advantage.py:advantage", name="median").samples()[:4]
    middle = statistics.median(line["reward"] for line in median)
    assert [line["advantage"] for line in median] == pytest.approx([line["reward"] - middle for line in median])
    # At a ratio of 1 the sigmoid's slope is PPO's.
    soft = runner.train(*ADAM, f"algorithm.loss={EXAMPLES}/soft_clip.py:loss")
    assert_same_weights(soft, runner.train(*ADAM, name="ours"))
