"""An export is the model that came in."""

import json
import shutil

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from rlhf.export import export
from rlhf.models.pretrained import Pretrained
from support import tiny
from support.model_files import assert_same_model, edit_config, published, tensors, write_tensors
from support.settings import job

QWEN, GEMMA = "qwen3_5 with vision", "gemma3 with vision"
FAMILIES = [*tiny.RECURRENT, "gpt_oss, a moe with sinks", "qwen3_next", "qwen3_moe", "nemotron_h", *tiny.MULTIMODAL]
SFT = ["algorithm=sft", "optimizer.lr=0.01", "optimizer.weight_decay=0.5"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
OTHER_MULTIMODAL = {
    "mistral3": ("mistral with a window", {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "head_dim": 8}),
    "llama4": (
        "qwen3",
        {"num_local_experts": 2, "intermediate_size_mlp": 16},
        VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "qwen3_5_moe": (
        "qwen3_next",
        {},
        {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    ),
    "gemma4": (
        "qwen3",
        {"vocab_size_per_layer_input": len(tiny.TOKENS), "hidden_size_per_layer_input": 8, "pad_token_id": 0},
        VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
}


def assert_holds_the_trained_weights(run):
    network, state = Pretrained(job(f"model.path={run.path}/model").model).load_network(), run.state()
    trained = {key.removeprefix("exp_avg/network.") for key in state if key.startswith("exp_avg/")}
    assert len(trained) > 8
    assert not [name for name in trained if "vis" in name or "projector" in name]
    assert all(network.get_parameter(name).equal(state[f"weight/network.{name}"]) for name in trained)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_comes_out_as_it_came_in(runner, family):
    start = published(family, runner.path / "start")
    run = runner.train(*SFT, f"model.path={start}")
    assert_same_model(start, run.path / "model")
    assert_holds_the_trained_weights(run)


def other_multimodal(model_type, folder, **of_vision):
    family, text, vision = OTHER_MULTIMODAL[model_type]
    text = (tiny.FAMILIES | tiny.OTHERS)[family][1] | {"vocab_size": len(tiny.TOKENS), "eos_token_id": tiny.EOS} | text
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision | of_vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("model_type", OTHER_MULTIMODAL)
def test_other_multimodal_families_do_too(runner, model_type):
    start = other_multimodal(model_type, runner.path / "start")
    run = runner.train(*SFT, f"model.path={start}")
    assert_same_model(start, run.path / "model")
    assert_holds_the_trained_weights(run)


def test_a_towers_buffers_are_not_cast(runner):
    start = other_multimodal("gemma4", runner.path / "start", use_clipped_linears=True)
    assert any(name.endswith("input_max") for name in tensors(start))
    run = runner.train(*SFT, f"model.path={start}", "model.save_dtype=bf16")
    assert_same_model(start, run.path / "model", torch.bfloat16)


@pytest.mark.parametrize("family", [QWEN, GEMMA])
@pytest.mark.parametrize(
    "settings",
    [
        ["model.save_dtype=bf16", "strategy.precision=bf16"],
        ["model.lora.rank=2"],
        ["model.lora.rank=2", "model.lora.quantize=true"],
        pytest.param(["strategy=fsdp", "cluster.processes=2", "strategy.precision=bf16"], marks=pytest.mark.ranks),
    ],
    ids=" ".join,
)
def test_however_it_is_trained(runner, family, settings):
    start = published(family, runner.path / "start")
    run = (runner.launch if "strategy=fsdp" in settings else runner.train)(*SFT, f"model.path={start}", *settings)
    dtype = torch.bfloat16 if "model.save_dtype=bf16" in settings else torch.float32
    assert_same_model(start, run.path / "model", dtype)


@pytest.mark.parametrize("family", [QWEN, GEMMA])
def test_after_a_resume_and_from_the_checkpoint_alone(runner, family):
    start = published(family, runner.path / "start")
    runner.train(*SFT, f"model.path={start}", "optimizer.schedule=constant")
    run = runner.train(*SFT, f"model.path={start}", "optimizer.schedule=constant", "train.steps=3")
    assert "Resuming after step 2" in runner.err
    assert_same_model(start, run.path / "model")
    moved = shutil.move(start, runner.path / "moved")
    export(run.path / "checkpoints/step-3", runner.path / "alone")
    assert_same_model(moved, runner.path / "alone")


@pytest.mark.parametrize(
    ("family", "spelling"),
    [
        (GEMMA, "in memory"),
        ("qwen3_moe", "in memory"),
        ("nemotron_h", "in memory"),
        ("qwen3_moe", "without the prefix"),
        ("llama", "without the prefix"),
        ("llama", "in memory"),  # with its tied head stored too
    ],
)
def test_no_spelling_of_the_names_leaves_a_stale_tensor(runner, family, spelling):
    start = tiny.save(family, runner.path / "start")
    if spelling == "in memory":
        write_tensors(start, tiny.network(family).state_dict())
    else:
        write_tensors(start, {name.removeprefix("model."): each for name, each in tensors(start).items()})
    run = runner.train(*SFT, f"model.path={start}")
    assert_same_model(start, run.path / "model")
    assert_holds_the_trained_weights(run)
    before, after = tensors(start), run.weights()
    assert not [
        name
        for name in before
        if before[name].ndim > 1 and "vis" not in name and "projector" not in name and after[name].equal(before[name])
    ]


def test_a_second_copy_of_the_embeddings_follows_the_first(runner):
    start = tiny.save("qwen2", runner.path / "start")
    before = tensors(start)
    extra = {
        "mtp.embed_tokens.weight": before["model.embed_tokens.weight"],
        "mtp.head.weight": before["lm_head.weight"],
    }
    write_tensors(start, before | extra | {"mtp.own.weight": (own := torch.randn_like(before["lm_head.weight"]))})
    after = runner.train(*SFT, f"model.path={start}").weights()
    assert after["mtp.embed_tokens.weight"].equal(after["model.embed_tokens.weight"])
    assert after["mtp.head.weight"].equal(after["lm_head.weight"])
    assert after["mtp.own.weight"].equal(own)


def test_a_classifiers_head_is_not_carried_into_a_language_model(runner):
    start = tiny.save("llama", runner.path / "start")
    write_tensors(start, tensors(start) | {"score.weight": torch.ones(1, 32)})
    edit_config(start, architectures=["LlamaForSequenceClassification"])
    run = runner.train(*SFT, f"model.path={start}")
    assert "score.weight" not in run.weights()
    assert AutoConfig.from_pretrained(run.path / "model").architectures == ["LlamaForCausalLM"]


@pytest.mark.parametrize("family", [QWEN, GEMMA])
def test_a_reward_model_keeps_the_towers_that_its_class_needs(runner, family):
    start = published(family, runner.path / "start")
    run = runner.train("algorithm=reward_model", f"model.path={start}")
    network, report = AutoModelForSequenceClassification.from_pretrained(run.path / "model", output_loading_info=True)
    assert not any(report.values()), report
    assert network.score.weight.equal(run.state()["weight/value_head.weight"])
    again = runner.train("algorithm=reward_model", f"model.path={run.path}/model", name="again")
    before, after = tensors(start), again.weights()
    assert after.keys() == run.weights().keys()
    assert all(after[name].equal(before[name]) for name in before if "vis" in name)


@pytest.mark.parametrize(
    "more", [[], ["model.lora.trainable_token_indices=[5]", "model.lora.modules_to_save=[norm]"]], ids=["plain", "more"]
)
@pytest.mark.parametrize("family", [QWEN, GEMMA])
def test_a_scorers_adapter_fits_the_classifier_with_its_towers(runner, family, more):
    from peft import PeftModel

    start, ids = published(family, runner.path / "start"), torch.tensor([[5, 6, 7, 8, 9]])
    settings = ["algorithm=reward_model", "optimizer.lr=0.01", "model.lora.rank=2", *more]
    run = runner.train(*settings, f"model.path={start}")
    merged, report = AutoModelForSequenceClassification.from_pretrained(run.path / "model", output_loading_info=True)
    assert not any(report.values()), report
    base = AutoModelForSequenceClassification.from_pretrained(start, config=merged.config)
    adapted = PeftModel.from_pretrained(base, run.path / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(ids).logits)


def test_what_a_starting_adapter_changed_in_a_tower_is_kept(runner):
    from peft import LoraConfig, get_peft_model

    start = tiny.save(GEMMA, runner.path / "start")
    options = LoraConfig(target_modules=["fc1"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(start), options)
    adapted.save_pretrained(runner.path / "adapter")
    run = runner.train(*SFT, f"model.path={runner.path}/adapter")
    towers = [
        each.model.vision_tower
        for each in (adapted.merge_and_unload(), AutoModelForCausalLM.from_pretrained(run.path / "model"))
    ]
    torch.testing.assert_close(*(tower.state_dict() for tower in towers), rtol=0, atol=0)


@pytest.mark.parametrize("family", [QWEN, GEMMA])
def test_a_checkpoint_with_trained_towers_and_no_layout_exports_and_resumes(runner, monkeypatch, family):
    """So the first release wrote them."""
    settings = [*SFT, f"model.path={(start := published(family, runner.path / 'start'))}"]
    with monkeypatch.context() as earlier:
        earlier.setattr("rlhf.models.spec.freeze_towers", lambda *_: None)
        earlier.setattr(Pretrained, "layout", None)
        run = runner.train(*settings)
    assert ("Only the text decoder" in runner.err) == (family == QWEN)
    assert not any(AutoModelForCausalLM.from_pretrained(run.path / "model", output_loading_info=True)[1].values())
    assert_same_model(start, runner.train(*settings, "train.steps=3").path / "model")


def test_a_towers_layer_may_be_named_as_a_target_and_gets_no_adapter(runner):
    settings = [*SFT, f"model.path={published(GEMMA, runner.path / 'start')}", "model.lora.rank=2"]
    assert "only layers of towers" in runner.error(*settings, "model.lora.target_modules=[fc1]", name="none")
    run = runner.train(*settings, "model.lora.target_modules=[up_proj,fc1]")
    assert all(".up_proj.lora_" in name for name in run.state())


def test_the_models_files_may_be_removed_while_it_trains(runner):
    kept = shutil.copytree(start := published(QWEN, runner.path / "start"), runner.path / "kept")
    runner.set_reward(
        f"import shutil\ndef score(completions):\n    shutil.rmtree({str(start)!r}, ignore_errors=True)\n"
        "    return list(range(len(completions)))"
    )
    assert_same_model(kept, runner.train(f"model.path={start}").path / "model")


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", SFT), (QWEN, [*SFT, "model.lora.rank=2"]), ("llama", ["algorithm=reward_model"])],
    ids=["whole", "lora", "scorer"],
)
def test_code_that_was_not_trusted_is_not_named_by_the_export(runner, family, settings):
    start = tiny.save(family, runner.path / "start")
    (start / "own.py").write_text("raise SystemExit('It ran.')")
    edit_config(start, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    file, own_tokenizer = start / "tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | own_tokenizer))
    model = runner.train(*settings, f"model.path={start}").path / "model"
    assert type(AutoConfig.from_pretrained(model, trust_remote_code=True)) is type(tiny.network(family).config)
    assert AutoTokenizer.from_pretrained(model, trust_remote_code=True).get_vocab() == tiny.tokenizer().get_vocab()


def test_a_large_export_is_sharded(runner, monkeypatch):
    monkeypatch.setattr("rlhf.models.weight_writer._SHARD_SIZE", "40KB")
    start = published(QWEN, runner.path / "start")
    model = runner.train(*SFT, f"model.path={start}").path / "model"
    assert len([*model.glob("*.safetensors")]) > 2
    assert tensors(model).keys() == tensors(start).keys()
    assert not any(AutoModelForImageTextToText.from_pretrained(model, output_loading_info=True)[1].values())
