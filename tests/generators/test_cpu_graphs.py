import random

import pytest
import torch

from rlhf.generators import cpu_graphs, decoders
from rlhf.generators.cpu_graphs import CpuGraphRunner
from rlhf.kernels.backends import Kernels
from rlhf.types import Request
from support import oracle, tiny
from support.generation import generate

KERNELS = Kernels("c", "c", "c", "c")


def requests():
    draw = random.Random(0)
    return [Request(draw.choices(range(5, 60), k=n), [draw.getrandbits(63) for _ in range(3)]) for n in (30, 1, 9)]


def count_passes(model):
    passes = []
    model.network.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    return passes


@pytest.mark.parametrize("family", tiny.PACKED)
def test_rows_that_join_end_and_outgrow_the_cache_have_the_plain_logprobs(family, monkeypatch):
    monkeypatch.setattr(decoders, "_FIRST_ROW_TOKENS", 12)
    model, plain, asked = tiny.language_model(family, KERNELS), tiny.network(family), requests()
    sampled = generate(model, asked, eos_ids=[60, 61, 62], max_new_tokens=40, max_rows=7)
    assert len({len(each.token_ids) for group in sampled for each in group}) > 2
    for request, group in zip(asked, sampled, strict=True):
        for each in group:
            expected = oracle.logprobs(plain, request.prompt_ids, each.token_ids.tolist(), 1.0)
            torch.testing.assert_close(torch.tensor(each.logprobs).float(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gemma2 with soft caps", "gpt2", *tiny.RECURRENT[:1]])
def test_a_replayed_step_skips_the_models_code_and_gives_the_same_bits(family, dtype, monkeypatch):
    def results():
        sampled = generate(model, requests(), eos_ids=[], top_p=0.9, temperature=0.7)
        return [(each.token_ids.tolist(), list(each.logprobs)) for group in sampled for each in group]

    model = tiny.language_model(family, KERNELS)
    model.compute_dtype, passes = dtype, count_passes(model)
    replayed = results()
    assert len(passes) == 1 + cpu_graphs._RECORDED_STEP
    monkeypatch.setattr(cpu_graphs, "_RECORDED_STEP", 0)
    assert results() == replayed


@pytest.mark.parametrize(
    ("step", "is_replayed"),
    [
        (lambda x: x[x % 3].flip(0)[1:].view(2, -1).max(1).values, True),
        (lambda x: torch.tensor([1, 2]).add_(x[:2]), True),
        (lambda x: torch.zeros(5).index_add_(0, x % 5, x.float()), True),
        (lambda x: x + 1 if x[0] > 7 else x - 1, False),
        (lambda x: x[x > 8].sum(), False),
        (lambda x: x * x.tolist()[0], False),
        (lambda x: x * int(x.numpy()[0]), False),
        (lambda x: x[x[0] % 5] + 1, False),
        (lambda x: (x + 1).unsqueeze_(0), False),
        (lambda x: x.expand(1 << 22, -1).clone()[0], False),
    ],
)
def test_only_a_step_that_cannot_depend_on_its_numbers_is_replayed(step, is_replayed):
    runner, numbers = CpuGraphRunner(), torch.arange(5)
    for _ in range(9):
        assert runner(lambda: step(numbers)).equal(step(numbers))
        numbers.add_(1)
    assert runner.is_recorded == is_replayed
