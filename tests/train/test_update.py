import math

import pytest
import torch

from rlhf.algorithms.base import Algorithm
from rlhf.strategies.learner import TorchLearner
from rlhf.train.update import Trainer, update_models
from rlhf.types import Branch, Group, StepInfo, Sum, branches_of
from support.settings import QUIET, job, learner


class TokenValues:
    """An objective whose loss for a token is the token's id times the one weight, which is 1."""

    unit = "response"

    def __init__(self, weight):
        self.weight = weight
        self.updates = []

    def computed(self, branches):
        return list(branches)

    def counts(self, branches, computed):
        self.updates.append(branches)
        return {"tokens": sum(len(branch.token_ids) for branch in branches)}

    def __call__(self, policy, batch):
        return {"loss": Sum((batch.targets * self.weight).sum(), "tokens")}


def trainer_of(*overrides, epochs=1, mini_batches=1):
    settings, (policy, weight) = job(*overrides), learner(*overrides)
    algorithm = Algorithm([], TokenValues(weight), epochs, mini_batches)
    planner = settings.train.planner(settings.cluster.ranks(), 1)
    return Trainer(policy, algorithm, settings.optimizer, planner, 0, QUIET)


@pytest.mark.parametrize("micro_batch_tokens", [1, 100])
def test_the_mean_is_over_all_tokens_and_not_over_micro_batches(micro_batch_tokens):
    trainer = trainer_of(f"train.micro_batch_tokens={micro_batch_tokens}")
    metrics, _ = update_models(trainer, [Group([0], [Branch([4]), Branch([1, 1, 1])])], StepInfo(0, 1))
    assert metrics["loss"] == metrics["grad_norm"] == 1.75


def test_the_schedule_is_sized_in_updates(monkeypatch):
    trainer, rates = trainer_of("optimizer.lr=12", "optimizer.schedule=linear", epochs=2, mini_batches=2), []
    monkeypatch.setattr(trainer.learner, "step", lambda lr: rates.append(lr) or 0.0)
    for done in range(3):
        update_models(trainer, [Group([0], [Branch([1]), Branch([2])])], StepInfo(done, 3))
    assert rates == pytest.approx(list(range(12, 0, -1)))


def test_each_epoch_shares_every_branch_out_once_and_anew():
    trainer, groups = trainer_of(epochs=2, mini_batches=3), [Group([n], [Branch([1]), Branch([2])]) for n in range(7)]
    update_models(trainer, groups, StepInfo(0, 1))
    updates = trainer.algorithm.objective.updates
    assert [len(branches) for branches in updates] == [4, 5, 5] * 2
    first, second = ([branch for branches in epoch for branch in branches] for epoch in (updates[:3], updates[3:]))
    assert set(first) == set(second) == set(branches_of(groups))
    assert first != second


def poison(monkeypatch, when):
    """Makes the gradient NaN in the chosen backward passes, counted from 1."""
    calls, backward = [], TorchLearner.backward

    def poisoned(learner, loss, is_last):
        calls.append(None)
        backward(learner, loss * math.nan if when(len(calls)) else loss, is_last)

    monkeypatch.setattr(TorchLearner, "backward", poisoned)


def test_a_non_finite_gradient_is_skipped_and_counted(runner, monkeypatch):
    one_step = runner.train("train.steps=1", name="one")
    poison(monkeypatch, lambda call: call == 2)
    run = runner.train()
    assert "Step 2: skipped 1 updates" in runner.err
    assert (run.steps()[1]["skipped_updates"], run.steps()[1]["grad_norm"]) == (1, None)
    torch.testing.assert_close(run.weights(), one_step.weights(), rtol=0, atol=0)


def test_a_gradient_that_stays_non_finite_stops_the_run_with_a_clean_checkpoint(runner, monkeypatch):
    with monkeypatch.context() as patch:
        poison(patch, lambda call: call > 1)
        assert "not finite in 3 steps in a row" in runner.error("train.steps=9")
        assert runner.folder().checkpoints() == ["step-3"]
    run = runner.train("train.steps=5")
    assert [line["skipped_updates"] for line in run.steps()] == [0, 1, 1, 0, 0]
    assert all(weight.isfinite().all() for weight in run.weights().values())


def test_a_run_without_one_finite_gradient_is_no_success(runner, monkeypatch):
    poison(monkeypatch, lambda _: True)
    for _ in range(2):
        assert "not finite in 2 steps in a row" in runner.error()
