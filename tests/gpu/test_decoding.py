import random
from types import SimpleNamespace

import pytest
import torch

from rlhf.generators.cuda_graphs import forbid_gpu_sync
from rlhf.generators.decode_loop import DecodeBatch, decode
from rlhf.generators.decoders import SharedPromptDecoder
from rlhf.kernels.backends import Kernels
from rlhf.types import Request
from support import oracle, tiny

pytestmark = pytest.mark.gpu

LIMIT = 100


def decode_batch(model, requests, top_p=1.0):
    seeds = [seed for request in requests for seed in request.seeds]
    sampling = SimpleNamespace(temperature=0.7, top_p=top_p, top_k=None)
    return DecodeBatch(SharedPromptDecoder(model, requests, LIMIT), seeds, sampling)


def requests():
    draw = random.Random(0)
    return [Request(draw.choices(range(5, 60), k=n), [draw.getrandbits(63) for _ in range(32)]) for n in (30, 1, 140)]


@pytest.mark.parametrize("family", tiny.PACKED)
@torch.no_grad()
def test_replayed_steps_give_the_oracles_logprobs_and_the_cpus_tokens(family):
    def completions(model):
        batch = decode_batch(model, requests())
        drawn = decode(batch, LIMIT, lambda _, ids: "eos" if ids[-1] in range(60, 64) else None, lambda _: None)
        return drawn, len(batch)

    found, rows_left = completions(tiny.language_model(family, Kernels(decoding="triton")).cuda())
    assert rows_left < 48
    assert [c.token_ids.tolist() for c in found] == [
        c.token_ids.tolist() for c in completions(tiny.language_model(family))[0]
    ]
    plain, prompts = tiny.network(family), [request.prompt_ids for request in requests() for _ in request.seeds]
    for prompt, completion in zip(prompts, found, strict=True):
        expected = oracle.logprobs(plain, prompt, completion.token_ids.tolist(), 0.7)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("backend", "python_steps"), [("triton", 0), ("torch", 20)])
@torch.no_grad()
def test_drawing_never_waits_for_the_gpu(backend, python_steps):
    model, steps = tiny.language_model("llama", Kernels(decoding=backend)).cuda(), []
    batch = decode_batch(model, requests(), top_p=0.9)
    batch.draw(2)
    model.network.get_input_embeddings().register_forward_hook(lambda *_: steps.append(1))
    with forbid_gpu_sync():
        batch.draw(20)
    assert len(steps) == python_steps


@torch.no_grad()
def test_a_model_that_waits_for_the_gpu_decodes_without_graphs(caplog):
    model = tiny.language_model("llama", Kernels(decoding="triton")).cuda()
    expected, _ = decode_batch(model, requests()).draw(20)
    model.network.model.norm.register_forward_hook(lambda _, __, states: states if states.any() else None)
    assert decode_batch(model, requests()).draw(20)[0].equal(expected)
    assert "without CUDA graphs" in caplog.text
