import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlhf.export import main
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
    assert main(["run/checkpoints/step-2", "out"]) == 1
    assert "no place for the trained network.model.layers.1." in capsys.readouterr().err
    assert [path.name for path in runner.path.glob("out*")] == ["out.partial"]
