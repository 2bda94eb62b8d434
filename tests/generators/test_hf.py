import random
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from rlhf.errors import UserError
from rlhf.generators.decode_loop import DecodeBatch
from rlhf.generators.hf import HFGeneratorSettings
from rlhf.models.packing import pack
from rlhf.types import Branch, Group, Request
from support import tiny
from support.memory import TensorShapes

DEFAULTS = {
    "max_new_tokens": 20,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": None,
    "stop": [],
    "eos_token_ids": None,
    "placement": "auto",
    "engines": None,
    "max_restarts": 0,
    "max_gap": None,
    "max_rows": 256,
    "max_cache_tokens": 65536,
}
# Enough of them that rows end at many different times.
EOS_IDS = list(range(60, 68))


def requests(lengths=(30, 1, 9, 17), rows=4):
    draw = random.Random(0)
    return [Request(draw.choices(range(5, 60), k=n), [draw.getrandbits(63) for _ in range(rows)]) for n in lengths]


def generate(model, asked, eos_ids=EOS_IDS, advance=lambda _: None, **changes):
    generator = HFGeneratorSettings(**DEFAULTS | changes).build_colocated(tiny.tokenizer(), eos_ids)
    generator.load_weights(SimpleNamespace(replica=lambda: nullcontext(model)))
    with generator.awake():
        return generator.generate(asked, advance)


def ids_of(groups):
    return [[completion.token_ids.tolist() for completion in group] for group in groups]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_output_equals_transformers(family):
    asked, plain = requests(rows=2), tiny.network(family)
    for request, group in zip(asked, generate(tiny.language_model(family), asked, top_k=1), strict=True):
        prompt = torch.tensor([request.prompt_ids])
        expected = plain.generate(prompt, do_sample=False, max_new_tokens=20, eos_token_id=EOS_IDS, pad_token_id=0)
        assert ids_of([group]) == [[expected[0, prompt.shape[1] :].tolist()] * 2]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_equal_the_trainers(family):
    model, asked = tiny.language_model(family), requests()
    sampled = generate(model, asked, temperature=0.7, top_p=0.9)
    assert len({len(ids) for group in ids_of(sampled) for ids in group}) > 3
    groups = [Group(r.prompt_ids, list(map(Branch, ids))) for r, ids in zip(asked, ids_of(sampled), strict=True)]
    expected = model(pack(groups, torch.device("cpu")), 0.7).logprobs
    found = torch.tensor([logprob for group in sampled for completion in group for logprob in completion.logprobs])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mistral with a window", "lfm2, a convolutional hybrid"])
@pytest.mark.parametrize("limits", [{"max_rows": 1}, {"max_rows": 3}, {"max_rows": 9}, {"max_cache_tokens": 90}])
def test_waves_change_no_completion(family, limits):
    model = tiny.language_model(family)
    assert ids_of(generate(model, requests(), **limits)) == ids_of(generate(model, requests()))


def test_each_prompt_is_computed_once_and_finished_rows_not_at_all():
    model, asked, fed = tiny.language_model("llama"), requests(), []
    model.network.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    sampled = ids_of(generate(model, asked))
    assert sum(fed) == sum(len(r.prompt_ids) for r in asked) + sum(len(ids) - 1 for group in sampled for ids in group)


def test_memory_is_bounded_whatever_the_batch_size():
    def largest_tensor(prompts):
        with TensorShapes() as shapes:
            generate(model, requests([30] * prompts), eos_ids=[], max_rows=8, max_new_tokens=3)
        return shapes.most_elements()

    model = tiny.language_model("llama")
    assert largest_tensor(12) == largest_tensor(2)


def test_every_eos_id_ends_a_response_and_stays_in_it():
    completions = [c for group in generate(tiny.language_model("llama"), requests(rows=16)) for c in group]
    assert {c.token_ids[-1] for c in completions if c.finished} == set(EOS_IDS)
    assert not any(set(c.token_ids[:-1]) & set(EOS_IDS) for c in completions)
    assert {len(c.token_ids) for c in completions if not c.finished} == {20}


def test_a_stop_text_ends_a_response_even_across_tokens():
    model, asked = tiny.language_model("llama"), requests([9], rows=1)
    ((whole,),) = ids_of(generate(model, asked, eos_ids=[]))
    ((cut,),) = generate(model, asked, eos_ids=[], stop=[tiny.tokenizer().decode(whole[5:8])])
    assert (cut.token_ids.tolist(), cut.finished) == (whole[:8], True)


def test_the_models_own_sampling_settings_are_ignored():
    model = tiny.language_model("qwen2", vocab_size=8)
    model.network.generation_config.top_k = 1
    torch.nn.init.zeros_(model.network.lm_head.weight)
    (group,) = generate(model, [Request([1], list(range(400)))], max_new_tokens=1)
    assert {completion.token_ids[0] for completion in group} == set(range(8))


def test_progress_adds_up_to_the_greatest_possible_total():
    reported = []
    generate(tiny.language_model("llama"), requests(), advance=reported.append)
    assert sum(reported) == 4 * 4 * 20


def test_broken_weights_are_an_error_rather_than_samples():
    model = tiny.language_model("llama")
    torch.nn.init.constant_(model.network.model.norm.weight, torch.nan)
    with pytest.raises(UserError, match="not finite"):
        generate(model, requests())


@pytest.mark.parametrize("family", ["mistral with a window", "lfm2, a convolutional hybrid"])
@pytest.mark.parametrize("keeps_ended_rows", [False, True])
def test_looking_at_the_tokens_only_now_and_then_changes_no_completion(family, keeps_ended_rows, monkeypatch):
    """As on a GPU, where a graph also runs on with rows that have ended."""
    model, reported = tiny.language_model(family), []
    expected = ids_of(generate(model, requests(), stop=["a"]))
    monkeypatch.setattr(DecodeBatch, "steps_per_sync", 6)
    if keeps_ended_rows:
        monkeypatch.setattr(DecodeBatch, "should_compact", lambda batch, live: 2 * live <= len(batch))
    assert ids_of(generate(model, requests(), stop=["a"], advance=reported.append)) == expected
    assert sum(reported) == 4 * 4 * 20
