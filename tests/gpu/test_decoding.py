import random

import pytest
import torch

from rlhf.generators.cuda_graphs import forbid_gpu_sync
from rlhf.kernels.backends import Kernels
from rlhf.types import Request
from support import oracle, tiny
from support.generation import generate, started_batch

pytestmark = pytest.mark.gpu

LIMIT = 100


def requests():
    draw = random.Random(0)
    return [Request(draw.choices(range(5, 60), k=n), [draw.getrandbits(63) for _ in range(32)]) for n in (30, 1, 140)]


@pytest.mark.parametrize("family", tiny.PACKED)
@torch.no_grad()
def test_replayed_steps_give_the_oracles_logprobs_and_the_cpus_tokens(family):
    def completions(model):
        groups = generate(model, requests(), range(60, 64), max_new_tokens=LIMIT, temperature=0.7, max_rows=64)
        return [completion for group in groups for completion in group]

    found = completions(tiny.language_model(family, Kernels(decoding="triton")).cuda())
    assert [c.token_ids.tolist() for c in found] == [
        c.token_ids.tolist() for c in completions(tiny.language_model(family))
    ]
    plain, prompts = tiny.network(family), [request.prompt_ids for request in requests() for _ in request.seeds]
    for prompt, completion in zip(prompts, found, strict=True):
        expected = oracle.logprobs(plain, prompt, completion.token_ids.tolist(), 0.7)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("backend", "python_steps"), [("triton", 0), ("torch", 16)])
@torch.no_grad()
def test_drawing_never_waits_for_the_gpu(backend, python_steps):
    model, steps = tiny.language_model("llama", Kernels(decoding=backend)).cuda(), []
    batch = started_batch(model, requests(), LIMIT, top_p=0.9)
    for row, drawn in zip(batch.rows, batch.draw()[0].tolist(), strict=True):
        row.token_ids += drawn
    model.network.get_input_embeddings().register_forward_hook(lambda *_: steps.append(1))
    with forbid_gpu_sync():
        batch.draw()
    assert len(steps) == python_steps


@torch.no_grad()
def test_a_model_that_waits_for_the_gpu_decodes_without_graphs(caplog):
    model = tiny.language_model("llama", Kernels(decoding="triton")).cuda()
    expected, _ = started_batch(model, requests(), LIMIT).draw()
    model.network.model.norm.register_forward_hook(lambda _, __, states: states if states.any() else None)
    assert started_batch(model, requests(), LIMIT).draw()[0].equal(expected)
    assert "without CUDA graphs" in caplog.text
