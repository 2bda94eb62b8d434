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
