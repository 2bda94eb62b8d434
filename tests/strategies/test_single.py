import math

import pytest
import torch

from rlhf.strategies.learner import TorchLearner
from support import tiny
from support.memory import TensorShapes
from support.replay import ADAM, replay
from support.settings import job, learner


def test_small_updates_add_up_under_bf16_compute():
    trained, weight = learner("strategy.precision=bf16")
    for _ in range(100):
        trained.backward(weight.bfloat16().sum(), is_last=True)
        trained.step(1e-4)
    assert weight.item() == pytest.approx(0.99, abs=1e-5)
    assert {tensor.dtype for tensor in trained.state().values()} == {torch.float32}


def test_the_norm_is_reported_before_clipping_and_the_clipped_gradient_is_applied():
    trained, weight = learner("optimizer.max_grad_norm=2", "optimizer.eps=2")
    trained.backward(10 * weight.sum(), is_last=True)
    assert trained.step(0.1) == pytest.approx(10)
    assert weight.item() == pytest.approx(1 - 0.1 * 2 / (2 + 2))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_without_a_finite_norm_touches_nothing(poison):
    trained, weight = learner("optimizer.weight_decay=0.1")
    before = {name: tensor.clone() for name, tensor in trained.state().items()}
    trained.backward(poison * weight.sum(), is_last=True)
    assert not math.isfinite(trained.step(0.1))
    torch.testing.assert_close(trained.state(), before, rtol=0, atol=0)
    assert weight.grad is None


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["optimizer.warmup_steps=2"], [0.5, 1, 1, 1]),
        (["optimizer.schedule=linear"], [1, 0.75, 0.5, 0.25]),
        (["optimizer.schedule=cosine"], [1, 0.853553, 0.5, 0.146447]),
        (["optimizer.schedule=linear", "optimizer.warmup_steps=2"], [0.5, 1, 1, 0.5]),
        (["optimizer.schedule=cosine", "optimizer.warmup_steps=8"], [0.125, 0.25, 0.375, 0.5]),
    ],
)
def test_schedules(overrides, expected):
    optimizer = job("optimizer.lr=1", *overrides).optimizer
    assert [optimizer.rate(update, 4, 1) for update in range(4)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("is_tied", [True, False])
def test_no_pass_makes_a_tensor_as_large_as_the_vocabularys_matrix(runner, monkeypatch, is_tied):
    class NewTensors(TensorShapes):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape == (len(tiny.TOKENS), 32) and not result.is_sparse:
                addresses[-1].add(result.data_ptr())
                kept.append(result)
            return result

    def backward(self, loss, is_last, real=TorchLearner.backward):
        with NewTensors():
            real(self, loss, is_last)
        addresses.extend([set()] * is_last)

    addresses, kept = [set()], []
    folder = tiny.save("llama", runner.path / "start", tie_word_embeddings=is_tied)
    monkeypatch.setattr(TorchLearner, "backward", backward)
    monkeypatch.setattr("rlhf.kernels.logprobs.CPU_SLICE_ELEMENTS", 40)
    replay(runner.train(*ADAM, f"model.path={folder}", "train.micro_batch_tokens=20"), folder)
    assert max(map(len, addresses)) == (1 if is_tied else 2)
