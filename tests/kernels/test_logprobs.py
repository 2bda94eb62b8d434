import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.kernels.logprobs import LogitTransform, fused_logprobs
from support.memory import TensorShapes
from support.oracle import relative_error


def plain(hidden, weight, bias, targets, temperature=1.0, scale=1.0, softcap=None):
    logits = torch.nn.functional.linear(hidden, weight, bias) * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs[range(len(targets)), targets], -(logprobs.exp() * logprobs).sum(-1)


@given(
    tokens=st.integers(1, 9),
    vocabulary=st.integers(2, 40),
    slice_elements=st.integers(1, 400),
    temperature=st.sampled_from([0.5, 1.0, 1.7]),
    scale=st.sampled_from([1.0, 0.5]),
    softcap=st.sampled_from([None, 2.0]),
    has_bias=st.booleans(),
    outputs=st.sampled_from([(0,), (1,), (0, 1)]),
)
def test_values_and_gradients_equal_whole_logits(
    tokens, vocabulary, slice_elements, temperature, scale, softcap, has_bias, outputs
):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 5, requires_grad=True), torch.randn(vocabulary, 5, requires_grad=True)
    bias = torch.randn(vocabulary, requires_grad=True) if has_bias else None
    inputs, upstream = (hidden, weight, bias, torch.randint(vocabulary, (tokens,))), torch.randn(2, tokens)

    def with_gradients(results):
        loss = sum((results[index] * upstream[index]).sum() for index in outputs)
        return [*results, *torch.autograd.grad(loss, [hidden, weight, bias][: 2 + has_bias])]

    transform = LogitTransform(scale, softcap)
    found = fused_logprobs(*inputs, temperature=temperature, transform=transform, slice_elements=slice_elements)
    expected = plain(*inputs, temperature, scale, softcap)
    torch.testing.assert_close(with_gradients(found), with_gradients(expected), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        ([16.0, 0.0], {"transform": LogitTransform(scale=1 / 16)}, [-0.3133, -1.3133]),
        ([60.0, 0.0], {"transform": LogitTransform(softcap=30)}, [0.0, -28.9208]),
        ([1.0, 0.0], {"temperature": 0.5}, [-0.1269, -2.1269]),
        ([-3000.0, 3000.0], {}, [-6000.0, 0.0]),
    ],
)
def test_worked_values(logits, options, expected):
    weight = torch.tensor(logits)[:, None]
    logprobs, entropy = fused_logprobs(
        torch.ones(2, 1), weight, None, torch.tensor([0, 1]), slice_elements=2, **options
    )
    assert logprobs.tolist() == pytest.approx(expected, abs=1e-4)
    assert entropy.isfinite().all()


def test_whole_logits_are_never_held():
    torch.manual_seed(0)
    hidden, weight = torch.randn(1024, 16, requires_grad=True), torch.randn(32000, 16, requires_grad=True)
    targets = torch.randint(32000, (1024,))
    with TensorShapes() as shapes:
        found, _ = fused_logprobs(hidden, weight, None, targets)
        gradients = torch.autograd.grad(found.sum(), [hidden, weight])
    assert shapes.most_elements() * 4 <= 16.4e6
    expected, _ = plain(hidden, weight, None, targets)
    for ours, theirs in zip(
        [found, *gradients], [expected, *torch.autograd.grad(expected.sum(), [hidden, weight])], strict=True
    ):
        assert relative_error(ours, theirs) < 1e-5


def test_autocast_gives_fp32_results_and_gradients():
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(50, (6,))
    with torch.autocast("cpu", torch.bfloat16):
        logprobs, _ = fused_logprobs(hidden, weight, None, targets, slice_elements=60)
    logprobs.sum().backward()
    assert logprobs.dtype == weight.grad.dtype == torch.float32
    assert 1e-5 < relative_error(logprobs, plain(hidden, weight, None, targets)[0]) < 2e-2
