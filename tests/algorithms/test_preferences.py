import gc
import math

import pytest
from peft import PeftModel

from rlhf.models.language_model import LanguageModel
from rlhf.train.loop import TrainingLoop
from support import tiny
from support.offline import LABELLED, PAIRS
from support.offline_oracle import Preference, Unpaired, check
from support.online_oracle import load

CACHED = "algorithm.reference.cache=true"


@pytest.mark.parametrize(
    ("algorithm", "settings", "tokens", "options"),
    [
        ("dpo", "", 1, {}),
        ("dpo", "", 10_000, {}),
        ("dpo", "label_smoothing=0.2 sft_coef=0.3 gamma=0.4", 80, {"smoothing": 0.2, "sft_coef": 0.3, "gamma": 0.4}),
        ("dpo", "average=true beta=0.7", 80, {"average": True, "beta": 0.7}),
        *(("dpo", f"loss={name}", 80, {"loss": name}) for name in ("rcdpo", "rpo", "rebel", "kto_pair")),
        ("dpo", "loss=kto_pair average=true", 1, {"loss": "kto_pair", "average": True}),
        ("ipo", "", 80, {"loss": "ipo", "average": True}),
        ("simpo", "", 80, {"loss": "simpo", "average": True, "beta": 2, "gamma": 0.5}),
        ("orpo", "", 80, {"loss": "orpo", "average": True, "sft_coef": 1}),
    ],
)
def test_each_loss_of_pairs_equals_the_oracle(runner, model_folder, algorithm, settings, tokens, options):
    run = runner.learn(algorithm, *(f"algorithm.{s}" for s in settings.split()), f"train.micro_batch_tokens={tokens}")
    assert runner.err.count("Loaded") == (1 if algorithm in ("simpo", "orpo") else 2)
    check(run, load(model_folder), Preference(load(model_folder), **options), PAIRS, PAIRS[:5])


@pytest.mark.parametrize("settings", [["train.micro_batch_tokens=1"], [CACHED]])
def test_kto_equals_the_oracle(runner, model_folder, settings):
    run = runner.learn("kto", "algorithm.desirable_weight=1.5", "algorithm.undesirable_weight=0.5", *settings)
    assert any(line["reference_point"] > 0.1 for line in run.steps())
    check(run, load(model_folder), Unpaired(load(model_folder), (0.5, 1.5)), LABELLED, LABELLED[:5])


@pytest.mark.parametrize("family", ["gpt2", "lfm2, a convolutional hybrid", "llama with dynamic rope"])
def test_dropout_is_off_and_the_plain_path_agrees(runner, family):
    folder = tiny.save(family, runner.path / "start")
    run = runner.learn("dpo", f"model.path={folder}")
    assert run.steps()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    check(run, load(folder), Preference(load(folder)), PAIRS, PAIRS[:5])


@pytest.mark.parametrize("is_another", [False, True])
def test_a_cached_reference_gives_the_same_run_and_leaves_no_second_model(
    runner, model_folder, monkeypatch, is_another
):
    reference = tiny.save("qwen2", runner.path / "reference", seed=1) if is_another else model_folder
    counts, run_loop = [], TrainingLoop.run

    def count():
        gc.collect()
        counts.append(sum(type(each) is LanguageModel for each in gc.get_objects()))

    monkeypatch.setattr(TrainingLoop, "run", lambda loop: (count(), run_loop(loop)))
    count()
    run = runner.learn("dpo", CACHED, *[f"algorithm.reference.path={reference}"] * is_another)
    assert counts[1] - counts[0] == 1
    assert runner.err.count("Loaded") == 1 + is_another
    check(run, load(model_folder), Preference(load(reference)), PAIRS, PAIRS[:5])


@pytest.mark.parametrize("settings", [[], [CACHED]])
def test_under_lora_the_base_is_the_reference(runner, model_folder, settings):
    untrained = runner.train("algorithm=dpo", "model.lora.rank=2", "optimizer.lr=0", "train.steps=1", name="untrained")
    run = runner.learn("dpo", "model.lora.rank=2", *settings)
    assert runner.err.count("Loaded") == 1
    start, end = (
        PeftModel.from_pretrained(load(model_folder), each.path / "adapter", is_trainable=True).eval()
        for each in (untrained, run)
    )
    check(run, start, Preference(load(model_folder)), PAIRS, PAIRS[:5], end)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("algorithm=ipo algorithm.label_smoothing=0.1", "algorithm.label_smoothing would go unused"),
        ("algorithm=orpo algorithm.gamma=1", "algorithm.gamma would go unused"),
        ("algorithm=simpo algorithm.reference.path=other", "algorithm.reference.path would go unused"),
        ("algorithm=simpo algorithm.reference.cache=true", "algorithm.reference.cache would go unused"),
        ("algorithm=dpo algorithm.loss=simpo", "Set algorithm.average=true"),
        ("algorithm=kto train.batch_size=1", "needs at least 2"),
        ("algorithm=dpo algorithm.loss=rebel data.columns.chosen_reward=''", "chosen_reward"),
        ("algorithm=dpo algorithm.reference.path=./nowhere", "algorithm.reference.path"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(runner, settings, expected):
    assert expected in runner.error(*settings.split())
    assert "Loaded" not in runner.err


@pytest.mark.parametrize("setting", ["dpo reference", "kto reference", "distill teacher"])
def test_rows_must_fit_the_context_of_the_other_model(runner, setting):
    short = tiny.save("gpt2", runner.path / "short", n_positions=64)
    settings = "algorithm={} algorithm.{}.path={}".format(*setting.split(), short).split()
    assert "reads at most 64 tokens. Set data.max_tokens" in runner.error(*settings)
    assert runner.train(*settings, "data.max_tokens=64", "train.steps=1").steps()[0]["grad_norm"] > 0
