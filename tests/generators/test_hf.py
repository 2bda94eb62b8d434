import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from rlhf.errors import UserError
from rlhf.generators import decode_loop, decoders
from rlhf.generators.cuda_graphs import CudaGraphRunner
from rlhf.generators.decode_loop import DecodeBatch
from rlhf.generators.decoders import SharedPromptDecoder
from rlhf.kernels.backends import Kernels
from rlhf.models.packing import pack
from rlhf.types import Branch, Group, Request
from support import oracle, tiny
from support.generation import EOS_IDS, finish, generate, generator_of
from support.memory import TensorShapes


def requests(lengths=(30, 1, 9, 17), rows=4):
    draw = random.Random(0)
    return [Request(draw.choices(range(5, 60), k=n), [draw.getrandbits(63) for _ in range(rows)]) for n in lengths]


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


@pytest.mark.parametrize("family", ["mistral with a window", "lfm2, a convolutional hybrid", "llama with dynamic rope"])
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


@pytest.mark.parametrize("family", ["mistral with a window", "lfm2, a convolutional hybrid", "llama with dynamic rope"])
def test_looking_at_the_tokens_only_now_and_then_changes_no_completion(family, monkeypatch):
    """As on a GPU, where rows that have ended run on meanwhile."""
    model, reported = tiny.language_model(family), []
    expected = ids_of(generate(model, requests(), stop=["a"]))
    monkeypatch.setattr(DecodeBatch, "steps_per_sync", 6)
    assert ids_of(generate(model, requests(), stop=["a"], advance=reported.append)) == expected
    assert sum(reported) == 4 * 4 * 20


def count_fed(model):
    fed = []
    model.network.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    return fed


def play(generator, episodes=6, turns=3):
    """Episodes of two prompts start at different steps, and come back after each turn, a few steps later."""
    draw, played = random.Random(1), []
    prompts = [draw.choices(range(5, 60), k=length) for length in (21, 6)]
    due = {Request(prompts[n % 2], [n], 9, keeps_cache=True): 2 * n for n in range(episodes)}
    for step in itertools.takewhile(lambda _: due or generator.is_busy, itertools.count()):
        ready = [request for request, at in due.items() if at <= step]
        generator.submit(ready)
        for request in ready:
            del due[request]
        for request, (completion,) in generator.step(lambda _: None) if generator.is_busy else ():
            played.append((request, completion))
            if (seed := request.seeds[0] + episodes) < episodes * turns:
                following = request.prompt_ids + completion.token_ids.tolist() + [5, 6, 7][: seed % 4]
                due[Request(following, [seed], 9, keeps_cache=True)] = step + seed % 5
    return played


def assert_plain_logprobs(family, played):
    plain = tiny.network(family)
    for request, completion in played:
        expected = oracle.logprobs(plain, request.prompt_ids, completion.token_ids.tolist())
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("cache_tokens", [4096, 250])
def test_turns_that_join_a_running_batch_get_the_plain_models_logprobs(family, cache_tokens):
    with generator_of(tiny.language_model(family), max_cache_tokens=cache_tokens) as generator:
        played = play(generator)
    assert len(played) == 18
    assert_plain_logprobs(family, played)


@pytest.mark.parametrize("family", ["llama", "qwen3_5, with a delta rule"])
def test_each_token_of_an_episode_is_computed_once(family):
    fed = count_fed(model := tiny.language_model(family))
    with generator_of(model) as generator:
        played = play(generator)
    last_turns = [(r.prompt_ids + c.token_ids.tolist())[:-1] for r, c in played if r.seeds[0] >= 12]
    assert sum(fed) == sum(map(len, last_turns)) - 2 * (21 + 6)


@pytest.mark.parametrize("family", ["qwen3_5, with a delta rule", "mamba2, without attention"])
def test_a_row_that_ran_on_past_its_end_leaves_no_recurrent_state_behind(family, monkeypatch):
    monkeypatch.setattr(DecodeBatch, "steps_per_sync", 4)
    with generator_of(tiny.language_model(family)) as generator:
        assert_plain_logprobs(family, play(generator))


def test_the_batch_and_the_prefix_cache_stay_within_their_bound(monkeypatch):
    held, step = [], SharedPromptDecoder.step

    def measuring(decoder, *args):
        held.append(decoder._shape.tokens + decoder._prefixes.tokens)
        return step(decoder, *args)

    monkeypatch.setattr(SharedPromptDecoder, "step", measuring)
    with generator_of(tiny.language_model("llama"), max_cache_tokens=300) as generator:
        play(generator, episodes=12)
    assert 250 < max(held) <= 300


def test_a_system_prompt_is_computed_once_though_its_requests_join_one_by_one():
    fed = count_fed(model := tiny.language_model("llama"))
    generate(model, [Request([9] * 50 + [n], [n]) for n in range(10, 15)], max_rows=1, max_new_tokens=1)
    assert sum(fed) == 50 + 5


@pytest.mark.parametrize("family", ["qwen3", "lfm2, a convolutional hybrid", "llama with dynamic rope"])
def test_responses_go_on_under_new_weights_with_each_tokens_own_logprob(family):
    model, (request,) = tiny.language_model(family), requests([9])
    old, new = tiny.network(family), tiny.network(family)
    for weight in new.parameters():
        weight.data *= 1.1
    with generator_of(model, eos_ids=[]) as generator:
        generator.submit([request])
        assert not [ended for _ in range(4) for ended in generator.step(lambda _: None)]
        generator.clear_cache()
        model.network.load_state_dict(new.state_dict())
        completions = finish(generator, [])[request]
    for completion in completions:
        before, after = (
            oracle.logprobs(each, request.prompt_ids, completion.token_ids.tolist()) for each in (old, new)
        )
        expected = torch.cat([before[:5], after[5:]])
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=1e-4)


def test_an_aborted_request_is_dropped_whether_it_runs_or_waits():
    model, asked = tiny.language_model("llama"), requests([5, 6, 7, 8])
    with generator_of(model, max_rows=8, eos_ids=[]) as generator:
        generator.submit(asked)
        generator.step(lambda _: None)
        generator.abort(asked[0]), generator.abort(asked[3])
        ended = finish(generator, [])
    assert list(ended) == asked[1:3]
    assert ids_of(ended.values()) == ids_of(generate(model, asked[1:3], eos_ids=[]))


@pytest.mark.kernels
@pytest.mark.parametrize("family", ["mistral with a window", "qwen3_5, with a delta rule"])
def test_a_graph_is_replayed_only_on_the_memory_that_it_was_captured_on(monkeypatch, family):
    """The stand-in for a CUDA graph checks the addresses that a real one would have recorded."""
    graphs, attend = [], decoders.shared_prompt_attention

    class Graph(CudaGraphRunner):
        def reset(self):
            self.graph = SimpleNamespace(used=None, replays=0)

        def __call__(self, step, overwritten):
            used[:] = overwritten
            result = step()
            if (graph := self.graph).used is None:
                graphs.append(graph)
                graph.used = list(used)
            assert [each.data_ptr() for each in used] == [each.data_ptr() for each in graph.used]
            graph.replays += 1
            return result

    def noting(query, key, value, cache, layout, written, options):
        used.extend([*cache.prompts, *cache.own, layout.prompt, layout.prompt_length, written.of_rows])
        return attend(query, key, value, cache, layout, written, options)

    used = []
    monkeypatch.setattr(decoders, "shared_prompt_attention", noting)
    monkeypatch.setattr(decode_loop, "_graph_runner", lambda _: Graph())
    monkeypatch.setattr(DecodeBatch, "steps_per_sync", 3)
    monkeypatch.setattr(SharedPromptDecoder, "is_replayable", property(lambda _: True, lambda *_: None), raising=False)
    with generator_of(tiny.language_model(family, Kernels(decoding="triton"))) as generator:
        assert_plain_logprobs(family, play(generator, episodes=4, turns=2))
    assert max(graph.replays for graph in graphs) > 6
