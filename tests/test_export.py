import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from rlhf.export import main
from rlhf.storage import exporting
from support import tiny
from support.layouts import layouts
from support.replay import ADAM, replay

WITH_A_STORED_BUFFER = (
    "deepseek_v3",
    tiny.FAMILIES["qwen2"][1]
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
    | {"v_head_dim": 6, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe with a window", "deepseek"])
def test_a_checkpoint_alone_gives_the_model_of_its_step(runner, monkeypatch, family):
    monkeypatch.setitem(tiny.FAMILIES, "deepseek", WITH_A_STORED_BUFFER)
    start = tiny.save(family, runner.path / "start")
    (runner.path / "mine.jinja").write_text("Q: {{ messages[0].content }} A:")
    settings = [f"model.path={start}", "data.chat_template=mine.jinja", "generator.eos_token_ids=[60]"]
    expected = runner.train(*settings, "train.steps=1", name="short")
    runner.train(*settings, "checkpoint.every=1")
    shutil.rmtree(start)
    assert main(["run/checkpoints/step-1", "out"]) == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), expected.weights(), rtol=0, atol=0)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(path) for path in ("out", "short/model"))
    assert ours(torch.tensor([[5, 6]])).logits.equal(theirs(torch.tensor([[5, 6]])).logits)
    assert AutoTokenizer.from_pretrained("out").chat_template == "Q: {{ messages[0].content }} A:"
    assert GenerationConfig.from_pretrained("out").eos_token_id == [60]


def test_mistakes_are_named_and_nothing_is_overwritten(runner, capsys):
    runner.train()
    assert main(["run", "out"]) == main(["run/checkpoints/step-2", "run/model"]) == 1
    messages = capsys.readouterr().err
    assert "run is no checkpoint" in messages
    assert "run/model exists already" in messages
    assert not (runner.path / "out").exists()


@layouts("single", "fsdp", "zero3")
def test_a_head_of_its_own_survives_a_configuration_that_says_tied(runner, layout):
    start = tiny.save("llama", runner.path / "start", tie_word_embeddings=False)
    tiny.network("llama").config.save_pretrained(start)
    run = runner.launch(*ADAM, f"model.path={start}", "algorithm.kl.coef=0.1", *layout)
    assert run.weights()["lm_head.weight"].equal(run.state()["weight/network.lm_head.weight"])
    replay(run, start, reference=AutoModelForCausalLM.from_pretrained(start), kl_coef=0.1)


def test_a_trained_weight_is_never_left_out(runner, capsys):
    tiny.network("llama", num_hidden_layers=1).config.save_pretrained(
        runner.train().path / "checkpoints/step-2/description"
    )
    (runner.path / "out.partial").mkdir()
    assert main(["run/checkpoints/step-2", "out", "--ignore-checksums"]) == 1
    assert "no place for the trained network.model.layers.1." in capsys.readouterr().err
    assert [path.name for path in runner.path.glob("out*")] == ["out.partial"]


def saved_in(dtype, folder, family="llama"):
    tiny.network(family).to(dtype).save_pretrained(tiny.save(family, folder))
    return folder


def dtypes(folder):
    """The type that config.json states, and those of the weights."""
    weights = load_file(folder / "model.safetensors").values()
    return json.loads((folder / "config.json").read_text())["dtype"], {weight.dtype for weight in weights}


@pytest.mark.parametrize(
    ("name", "more"), [("bfloat16", []), ("float16", ["model.lora.rank=2"]), ("bfloat16", ["algorithm.ema_decay=0.5"])]
)
def test_a_model_keeps_its_original_type_and_size(runner, name, more):
    start = saved_in(getattr(torch, name), runner.path / "start")
    run = runner.train(f"model.path={start}", "model.save_dtype=original", *more)
    assert main(["run/checkpoints/step-2", "out"]) == 0
    for folder in (run.path / "model", runner.path / "out", *run.path.glob("model/ema")):
        assert dtypes(folder) == (name, {getattr(torch, name)})
        assert (folder / "model.safetensors").stat().st_size == (start / "model.safetensors").stat().st_size
        assert not (folder / "save_dtype.txt").exists()


def test_the_original_type_is_that_of_the_weights_where_the_configuration_states_none(runner):
    config = saved_in(torch.bfloat16, runner.path / "start") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": None}))
    run = runner.train("model.path=start", "model.save_dtype=original")
    assert dtypes(run.path / "model") == ("bfloat16", {torch.bfloat16})


def test_the_type_may_change_in_a_finished_or_resumed_run(runner):
    saved_in(torch.float16, runner.path / "start")
    run = runner.train("model.path=start")
    exact, model = run.weights(), run.path / "model"
    assert dtypes(model) == ("float32", {torch.float32})
    for setting, dtype in [("bf16", torch.bfloat16), ("original", torch.float16), ("fp32", torch.float32)]:
        runner.train("model.path=start", f"model.save_dtype={setting}")
        torch.testing.assert_close(run.weights(), {k: v.to(dtype) for k, v in exact.items()}, rtol=0, atol=0)
    runner.train("model.path=start", "model.save_dtype=bf16", "train.steps=3")
    assert dtypes(model) == ("bfloat16", {torch.bfloat16})
    written = (model / "model.safetensors").stat().st_mtime_ns
    runner.train("model.path=start", "model.save_dtype=bf16", "train.steps=3")
    assert (model / "model.safetensors").stat().st_mtime_ns == written


@pytest.mark.parametrize("rank", [0, 2])
def test_a_scorer_keeps_its_original_type(runner, rank):
    saved_in(torch.bfloat16, runner.path / "start")
    run = runner.train(
        "algorithm=reward_model", "model.path=start", "model.save_dtype=original", f"model.lora.rank={rank}"
    )
    assert dtypes(run.path / "model") == ("bfloat16", {torch.bfloat16})
    assert AutoModelForSequenceClassification.from_pretrained(run.path / "model").score.weight.any()


def test_what_transformers_keeps_in_fp32_is_not_rounded(runner, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, "deepseek", WITH_A_STORED_BUFFER)
    tiny.save("deepseek", runner.path / "start")
    run = runner.train("algorithm=sft", "model.path=start", "model.save_dtype=bf16")
    wide = [name for name, weight in run.weights().items() if weight.dtype != torch.bfloat16]
    assert wide == ["model.layers.1.mlp.gate.e_score_correction_bias"]


@pytest.mark.parametrize(
    ("value", "rank", "cause"),
    [(math.nan, 0, "as trained"), (math.inf, 2, "as trained"), (1e5, 0, "in float16"), (1e5, 2, "in float16")],
)
def test_weights_that_are_not_finite_are_never_exported(runner, monkeypatch, capsys, value, rank, cause):
    saved_in(torch.float16, runner.path / "start")
    settings = ["algorithm=sft", "model.path=start", "model.save_dtype=original", f"model.lora.rank={rank}"]
    run = runner.train(*settings)

    def exported():
        return {path: path.read_bytes() for name in ("model", "adapter") for path in run.path.glob(f"{name}*/*")}

    def diverged(tensors):
        for tensor in tensors.values():
            tensor.fill_(value)

    before = exported()
    monkeypatch.setattr(exporting, "tensor_loader", lambda _: diverged)
    assert f"isn't finite {cause}" in runner.error(*settings, "train.steps=3")
    assert exported() == before
    assert main(["run/checkpoints/step-3", "out"]) == 1
    assert f"isn't finite {cause}" in capsys.readouterr().err
    assert not list(runner.path.glob("out*"))
