"""Whole runs of this year's families: hybrids, attention sinks, mixtures of experts and multimodal checkpoints."""

import pytest
import torch

from support import oracle, tiny
from support.episodes import ONE_STEP
from support.layouts import case
from support.online_oracle import load

RECENT = [*tiny.RECURRENT, "gpt_oss, a moe with sinks", *tiny.OTHERS, *tiny.MULTIMODAL]


@pytest.mark.parametrize(("layout", "family"), [case(layout, each) for layout in ("single", "fsdp") for each in RECENT])
def test_grpo_has_the_plain_gradient_and_computes_each_prompt_once(runner, layout, family):
    folder = tiny.save(family, runner.path / "start")
    runner.set_reward(
        "def score(completions): return [sum(map(ord, text)) % 7 + n / 9 for n, text in enumerate(completions)]"
    )
    settings = [
        *ONE_STEP,
        *layout,
        f"model.path={folder}",
        "generator.max_new_tokens=14",
        "generator.eos_token_ids=[10,11,12,13]",
    ]
    run = (runner.train if layout == ["strategy=single"] else runner.launch)(*settings)
    network, samples, state, (line,) = load(folder), run.samples(), run.state(), run.steps()
    oracle.grpo_loss(network, samples)[0].backward()
    trained = {name: weight.grad for name, weight in network.named_parameters() if weight.grad is not None}
    found = torch.cat([10 * state[f"exp_avg/network.{name}"].flatten() for name in trained])  # Adam's first moment
    assert oracle.relative_error(found, torch.cat([each.flatten() for each in trained.values()])) < 1e-4
    assert line["sampler_gap"] < 1e-4
    responses = sum(len(sample["completion_ids"]) - 1 for sample in samples)
    assert responses < line["train_tokens"] <= responses + sum(len(sample["prompt_ids"]) for sample in samples[::4])


def test_the_plain_path_counts_each_prompt_for_each_response(runner):
    run = runner.train(
        f"model.path={tiny.save('llama with dynamic rope', runner.path / 'start')}", "algorithm.kl.coef=0.1"
    )
    tokens = sum(len(sample["prompt_ids"] + sample["completion_ids"]) - 1 for sample in run.samples())
    assert sum(line["train_tokens"] for line in run.steps()) == tokens


def test_a_model_that_sees_later_tokens_is_refused(runner, monkeypatch):
    monkeypatch.setitem(tiny.OTHERS, "bert", ("bert", tiny.FAMILIES["qwen2"][1] | {"pad_token_id": 0}))
    assert "isn't causal" in runner.error(f"model.path={tiny.save('bert', runner.path / 'encoder')}")
    run = runner.train(f"model.path={tiny.save('bert', runner.path / 'decoder', is_decoder=True)}")
    assert run.steps()[0]["sampler_gap"] < 1e-4


def test_a_model_whose_cache_cannot_be_copied_decodes_without_it(runner, monkeypatch):
    sizes = tiny.FAMILIES["qwen2"][1] | {"head_dim": 8, "num_local_experts": 2}
    monkeypatch.setitem(tiny.OTHERS, "minimax", ("minimax", sizes))
    run = runner.train(f"model.path={tiny.save('minimax', runner.path / 'start')}")
    assert runner.err.count("Generating without this model's cache") == 1
    assert max(line["sampler_gap"] for line in run.steps()) < 1e-4
