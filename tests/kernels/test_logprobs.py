import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.kernels.head import LogitTransform
from rlhf.kernels.logprobs import accumulate_in_place, fused_logprobs
from support.memory import TensorShapes
from support.oracle import relative_error

ACCELERATED = [pytest.param(name, marks=pytest.mark.kernels) for name in ("triton", "liger")]
every_backend = pytest.mark.parametrize("backend", ["torch", "c", *ACCELERATED])


def plain(hidden, weight, bias, targets, temperature=1.0, scale=1.0, softcap=None):
    logits = torch.nn.functional.linear(hidden, weight, bias) * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs = (logits / temperature).log_softmax(-1)
    return logprobs[range(len(targets)), targets], -(logprobs.exp() * logprobs).sum(-1)


def assert_equals_whole_logits(backend, shape, slice_elements, temperature, scale, softcap, has_bias, outputs):
    torch.manual_seed(0)
    tokens, vocabulary, width = shape
    hidden = torch.randn(tokens, width, requires_grad=True)
    weight = (torch.randn(vocabulary, width) * (5 / width) ** 0.5).requires_grad_()
    bias = torch.randn(vocabulary, requires_grad=True) if has_bias else None
    inputs, upstream = (hidden, weight, bias, torch.randint(vocabulary, (tokens,))), torch.randn(2, tokens)

    def with_gradients(results):
        loss = sum((results[index] * upstream[index]).sum() for index in outputs)
        return [*results, *torch.autograd.grad(loss, [hidden, weight, bias][: 2 + has_bias])]

    options = {"transform": LogitTransform(scale, softcap), "slice_elements": slice_elements, "backend": backend}
    found = fused_logprobs(*inputs, temperature=temperature, **options)
    expected = plain(*inputs, temperature, scale, softcap)
    torch.testing.assert_close(with_gradients(found), with_gradients(expected), atol=3e-5, rtol=1e-4)


@every_backend
@given(
    shape=st.tuples(st.integers(1, 9), st.integers(2, 40), st.just(5)),
    slice_elements=st.integers(1, 400),
    temperature=st.sampled_from([0.5, 1.0, 1.7]),
    scale=st.sampled_from([1.0, 0.5]),
    softcap=st.sampled_from([None, 2.0]),
    has_bias=st.booleans(),
    outputs=st.sampled_from([(0,), (1,), (0, 1)]),
)
def test_values_and_gradients_equal_whole_logits(backend, **drawn):
    assert_equals_whole_logits(backend, **drawn)


@pytest.mark.kernels
@pytest.mark.parametrize("tile", ["hopper", "half", "fp32"])
@pytest.mark.parametrize(
    ("shape", "slice_width"), [((131, 700, 70), 300), ((257, 513, 128), 600), ((128, 256, 33), 256)]
)
def test_every_triton_tile_takes_ragged_sizes(tile, shape, slice_width, monkeypatch):
    from rlhf.kernels.logprobs_triton import TILES

    monkeypatch.setitem(TILES, "fp32", TILES[tile])
    assert_equals_whole_logits("triton", shape, shape[0] * slice_width, 0.7, 0.5, 4.0, True, (0, 1))


@pytest.mark.kernels
def test_tritons_offsets_pass_32_bits():
    """The rows lie far apart in memory that is never touched. benchmarks/gpu.py fills such a span."""
    torch.manual_seed(0)
    near, weight, targets = torch.randn(3, 16).half(), torch.randn(20, 16).half(), torch.tensor([4, 19, 0])
    far = torch.empty_strided((3, 16), ((1 << 30) + 16, 1), dtype=torch.half).copy_(near).requires_grad_()
    exact = near.float().requires_grad_()
    found, expected = (
        fused_logprobs(far, weight, None, targets, backend="triton"),
        plain(exact, weight.float(), None, targets),
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(results[0].sum(), rows)[0] for results, rows in [(found, far), (expected, exact)])
    assert relative_error(*gradients) < 2e-3


@every_backend
def test_no_tokens_give_a_gradient_of_zeros(backend):
    hidden, weight = torch.zeros(0, 5, requires_grad=True), torch.randn(7, 5, requires_grad=True)
    fused_logprobs(hidden, weight, None, torch.zeros(0, dtype=torch.long), backend=backend)[0].sum().backward()
    assert weight.grad.equal(torch.zeros(7, 5))


@pytest.mark.parametrize("backend", ["c", *ACCELERATED])
def test_the_largest_tensor_does_not_grow_with_tokens_times_vocabulary(backend):
    torch.manual_seed(0)
    hidden, weight = torch.randn(128, 4, requires_grad=True), torch.randn(1024, 4, requires_grad=True)
    with TensorShapes() as shapes:
        options = {"slice_elements": 128 * 64, "backend": backend}
        fused_logprobs(hidden, weight, None, torch.randint(1024, (128,)), **options)[0].sum().backward()
    assert shapes.most_elements() <= 128 * 1024 / 4


@every_backend
@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        ([16.0, 0.0], {"transform": LogitTransform(scale=1 / 16)}, [-0.3133, -1.3133]),
        ([60.0, 0.0], {"transform": LogitTransform(softcap=30)}, [0.0, -28.9208]),
        ([1.0, 0.0], {"temperature": 0.5}, [-0.1269, -2.1269]),
        ([-3000.0, 3000.0], {}, [-6000.0, 0.0]),
    ],
)
def test_worked_values(backend, logits, options, expected):
    weight = torch.tensor(logits)[:, None]
    logprobs, entropy = fused_logprobs(
        torch.ones(2, 1), weight, None, torch.tensor([0, 1]), slice_elements=2, backend=backend, **options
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


@pytest.mark.parametrize("backend", ["torch", "c"])
def test_autocast_gives_fp32_results_and_gradients(backend):
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets = torch.randint(50, (6,))
    with torch.autocast("cpu", torch.bfloat16):
        logprobs, _ = fused_logprobs(hidden, weight, None, targets, slice_elements=60, backend=backend)
    logprobs.sum().backward()
    assert logprobs.dtype == weight.grad.dtype == torch.float32
    assert 1e-5 < relative_error(logprobs, plain(hidden, weight, None, targets)[0]) < 2e-2


@every_backend
def test_a_gradient_that_is_added_in_place_is_the_same(backend):
    torch.manual_seed(0)
    hidden, weight, targets = torch.randn(6, 8), torch.randn(50, 8, requires_grad=True), torch.randint(50, (6,))
    (expected,) = torch.autograd.grad(sum(plain(hidden, weight, None, targets)).sum(), weight)
    accumulate_in_place(weight)
    for _ in range(3):
        sum(fused_logprobs(hidden, weight, None, targets, slice_elements=60, backend=backend)).sum().backward()
    torch.testing.assert_close(weight.grad, 3 * expected, atol=3e-5, rtol=1e-4)
