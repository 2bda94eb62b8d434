import pytest
import torch

from rlhf.kernels.distillation import fused_distillation
from rlhf.kernels.head import IDENTITY, Head, LogitTransform
from support.memory import TensorShapes
from support.oracle import relative_error


def random_head(vocabulary, width, has_bias=False, transform=IDENTITY):
    bias = torch.randn(vocabulary, requires_grad=True) if has_bias else None
    return Head(torch.randn(vocabulary, width, requires_grad=True), bias, transform)


def whole_logits(hidden, head):
    logits = torch.nn.functional.linear(hidden, head.weight, head.bias) * head.transform.scale
    return logits if (cap := head.transform.softcap) is None else cap * (logits / cap).tanh()


def test_the_worked_value():
    student, teacher = (Head(torch.tensor(p).log()[:, None], None, IDENTITY) for p in ([0.6, 0.4], [0.7, 0.3]))
    logprob, soft = fused_distillation(torch.ones(1, 1), student, torch.tensor([0]), torch.ones(1, 1), teacher)
    assert (-0.6 * logprob + 0.4 * soft).item() == pytest.approx(0.559481, abs=1e-6)


@pytest.mark.parametrize("slice_width", [1, 7, 100])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize(
    ("own", "theirs", "has_bias", "teachers_vocabulary"),
    [
        (IDENTITY, IDENTITY, False, 23),
        (LogitTransform(0.5, 2.0), LogitTransform(2.0), True, 23),
        (LogitTransform(3.0), LogitTransform(1.0, 3.0), True, 31),
    ],
)
def test_values_and_gradients_equal_plain_torch(slice_width, used, own, theirs, has_bias, teachers_vocabulary):
    torch.manual_seed(0)
    hidden, taught, targets = torch.randn(9, 5, requires_grad=True), torch.randn(9, 6), torch.randint(23, (9,))
    student, teacher = random_head(23, 5, has_bias, own), random_head(teachers_vocabulary, 6, has_bias, theirs)
    logprobs = whole_logits(hidden, student).log_softmax(1)
    expected = logprobs[range(9), targets], -(whole_logits(taught, teacher)[:, :23].softmax(1) * logprobs).sum(1)
    found = fused_distillation(hidden, student, targets, taught, teacher, 9 * slice_width)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    pulls, leaves = torch.randn(2, 9), [hidden, student.weight, *[student.bias] * has_bias]
    ours, plain = (torch.autograd.grad(sum(each[n] @ pulls[n] for n in used), leaves) for each in (found, expected))
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


def test_under_autocast_it_stays_near_fp32():
    torch.manual_seed(0)
    hidden, head = torch.randn(9, 16, requires_grad=True), random_head(50, 16, True, LogitTransform(0.25))
    teacher, results = random_head(50, 16, True, LogitTransform(0.25)), []
    for dtype in (torch.float32, torch.bfloat16):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            lowered = teacher._replace(weight=teacher.weight.to(dtype))
            _, soft = fused_distillation(hidden, head, torch.arange(9), hidden.detach(), lowered, 90)
        results.append([soft, *torch.autograd.grad(soft.sum(), [hidden, head.weight])])
    assert all(0 < relative_error(low, high) < 0.02 for high, low in zip(*results, strict=True))


def test_no_tensor_holds_whole_logits():
    hidden, student, teacher = torch.randn(128, 4, requires_grad=True), random_head(2000, 4), random_head(2000, 4)
    with TensorShapes() as shapes:
        sum(fused_distillation(hidden, student, torch.arange(128), hidden.detach(), teacher, 12_800)).sum().backward()
    assert shapes.most_elements() == 12_800
