import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlhf.models.language_model import LanguageModel
from support import tiny
from support.replay import ADAM, replay


@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 70, 10_000])
def test_training_equals_the_oracle_however_it_is_split(runner, model_folder, micro_batch_tokens):
    uneven = f"generator.eos_token_ids={list(range(10, 30))}".replace(" ", "")
    run = runner.train(*ADAM, uneven, "train.steps=4", f"train.micro_batch_tokens={micro_batch_tokens}")
    assert any(0 < line["constant_groups"] < 1 for line in run.steps())
    replay(run, model_folder)


@pytest.mark.parametrize(
    "family", ["gpt2", "gemma2 with soft caps", "lfm2, a convolutional hybrid", "llama with dynamic rope"]
)
def test_kl_and_temperature_equal_the_oracle(runner, family):
    folder = tiny.save(family, runner.path / "start")
    run = runner.train(
        *ADAM, f"model.path={folder}", "train.steps=3", "algorithm.kl.coef=0.5", "generator.temperature=0.7"
    )
    assert run.steps()[0]["kl"] == pytest.approx(0, abs=1e-9)  # in spite of GPT-2's dropout
    assert run.steps()[2]["kl"] > 1e-4
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    replay(run, folder, temperature=0.7, reference=reference, kl_coef=0.5)


def test_another_model_as_the_reference(runner, model_folder):
    other = tiny.save("llama", runner.path / "other", seed=1)
    run = runner.train(*ADAM, "algorithm.kl.coef=0.1", f"algorithm.reference.path={other}")
    replay(run, model_folder, reference=AutoModelForCausalLM.from_pretrained(other), kl_coef=0.1)


def test_several_epochs_clip_as_the_oracle_does(runner, model_folder):
    run = runner.train(*ADAM, "algorithm.update_epochs=3")
    assert run.steps()[0]["clip_fraction"] > 0
    replay(run, model_folder, epochs=3)


def test_constant_groups_are_not_computed_yet_adam_still_steps(runner, model_folder, monkeypatch):
    runner.set_reward(
        "def score(completions, trainer_state):\n"
        "    return [0.35 if trainer_state.global_step else n for n in range(len(completions))]"
    )
    computed, forward = [], LanguageModel.forward

    def counting(model, batch, temperature):
        computed.append(sum(len(group.branches) for group in batch.groups))
        return forward(model, batch, temperature)

    monkeypatch.setattr(LanguageModel, "forward", counting)
    plain = [f"model.kernels.{part}=torch" for part in ("head", "attention", "layers", "decoding")]
    run = runner.train(*ADAM, *plain)  # any other kernels are tried out first
    assert computed == [16, 1]
    assert run.steps()[1]["grad_norm"] == 0
    replay(run, model_folder)


def test_the_sampled_ids_are_trained_even_where_the_text_would_tokenise_otherwise(runner, model_folder):
    network, (a, b) = tiny.network("phi with a head bias"), (tiny.TOKENS.index(token) for token in "ab")
    network.lm_head.bias.data[[a, b]] = 9
    folder = tiny.save("phi with a head bias", runner.path / "start")
    network.save_pretrained(folder)
    runner.set_reward("def score(completions): return [text.count('ab') for text in completions]")
    run = runner.train(*ADAM, f"model.path={folder}")
    assert any((a, b) in itertools.pairwise(sample["completion_ids"]) for sample in run.samples())
    replay(run, folder)


def test_it_learns(runner):
    run = runner.train("train.steps=30", "optimizer.lr=0.01", "algorithm.group_size=8", f"data.eval={runner.data}")
    before, after = (line["eval/reward"] for line in run.lines() if "eval/reward" in line)
    assert before < 0.3
    assert after > 0.8


@pytest.mark.parametrize("checkpointing", ["true", "selective", "false"])
def test_bf16_compute_trains(runner, checkpointing):
    run = runner.train(
        "strategy.precision=bf16", "algorithm.kl.coef=0.1", f"model.gradient_checkpointing={checkpointing}"
    )
    assert 1e-5 < run.steps()[0]["grad_norm"] < 100
    assert run.steps()[0]["kl"] == 0
    assert run.steps()[0]["sampler_gap"] < 0.05
    assert {weight.dtype for weight in run.weights().values()} == {torch.float32}
