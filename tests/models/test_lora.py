import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf import export
from rlhf.models.full_weights import named_full_weights
from rlhf.models.lora import quantization
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from support import oracle, tiny
from support.layouts import UNEVEN, layouts
from support.replay import ADAM, replay
from support.settings import job

LORA = ["model.lora.rank=4", "algorithm.kl.coef=0.3"]
ON_A_NEWER_CPU = "import bitsandbytes.nn.modules as modules; modules.has_avx512bf16 = lambda: True"
MIXTURES = ["qwen2_moe with a window", "gpt_oss, a moe with sinks"]
IDS = torch.tensor([[5, 6, 7, 8, 9]])


def plain(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", *tiny.RECURRENT, *tiny.OTHERS, *MIXTURES, *tiny.MULTIMODAL])
def test_lora_equals_plain_peft_with_the_base_as_reference(runner, family):
    folder = tiny.save(family, runner.path / "start")
    settings = [*ADAM, *LORA, f"model.path={folder}", "train.steps=3"]
    untrained = runner.train(*settings, "optimizer.lr=0", "train.steps=1", name="untrained")
    run = runner.train(*settings)
    assert runner.err.count("Loaded") == 1
    assert run.steps()[0]["kl"] == 0 < run.steps()[2]["kl"]

    def adapted(trained):
        return PeftModel.from_pretrained(plain(folder), trained.path / "adapter", is_trainable=True).eval()

    replay(run, adapted(untrained), adapted(run), reference=plain(folder), kl_coef=0.3)
    assert_same_logits(plain(run.path / "model"), adapted(run))
    assert not plain(run.path / "model")(IDS).logits.allclose(plain(folder)(IDS).logits, atol=1e-2)
    assert_same_logits(Pretrained(job(f"model.path={run.path / 'adapter'}").model).load_network(), adapted(run))
    assert all("lora_" in key for key in run.state())
    trained = [tensor for key, tensor in run.state().items() if key.startswith("weight/")]
    assert all(tensor.any() for tensor in trained)
    assert Pretrained(job(*settings).model).size.adapter_per_rank * 4 == sum(map(torch.numel, trained))


@layouts("ddp", "fsdp on three", "fsdp context", "zero1", "zero2", "zero3", "zero3 offloaded")
def test_lora_under_every_strategy_and_across_a_resume(runner, layout):
    settings = [*UNEVEN, *LORA]
    runner.launch(*settings, *layout, "train.steps=2")
    runner.launch(*settings, *layout).assert_close_run(runner.train(*settings, name="alone"))


@layouts("single", "fsdp", "zero3")
def test_lora_in_bf16(runner, layout):
    first, second = runner.launch(*ADAM, *LORA, *layout, "strategy.precision=bf16").steps()
    assert first["kl"] == 0 < second["kl"]
    assert second["sampler_gap"] < 0.05


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@layouts("single", "fsdp")
def test_a_run_that_starts_from_an_adapter_has_it_in_the_reference(runner, model_folder, layout):
    config = LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    start = get_peft_model(plain(model_folder), config)
    start.base_model.model.lm_head.modules_to_save.default.weight.data *= 2
    start.save_pretrained("adapter")
    assert not start(IDS).logits.allclose(plain(model_folder)(IDS).logits, atol=1e-2)
    for name, lora in [("lora", LORA), ("full", LORA[1:])]:
        run = runner.launch(*lora, *layout, "model.path=adapter", "optimizer.lr=0", name=name)
        assert run.steps()[0]["kl"] == 0
        assert_same_logits(plain(run.path / "model"), start)


def test_export_merges_and_says_where_the_base_is_named(runner):
    start = tiny.save("llama", runner.path / "start")
    run = runner.train(*ADAM, *LORA, "model.path=start", "model.lora.target_modules=[q_proj,v_proj]")
    assert export.main(["run/checkpoints/step-2", "out"]) == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), run.weights(), rtol=0, atol=0)
    adapter = load_file("out/adapter/adapter_model.safetensors")
    assert {name.split(".")[-3] for name in adapter} == {"q_proj", "v_proj"}
    config = json.loads((run.path / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(start)
    shutil.rmtree(start)
    with pytest.raises(export.UserError, match=r"named in .*lora\.json"):
        export.export(run.path / "checkpoints/step-2", runner.path / "other")


def test_the_default_rate_is_lora_s():
    rates = [job(*given).optimizer.lr for given in ([], LORA, [*LORA, "optimizer.lr=0.50"])]
    assert rates == [1e-6, 1e-5, 0.5]


def test_mistakes_are_named(runner):
    assert "Did you mean q_proj?" in runner.error(*LORA, "model.lora.target_modules=[qproj]")
    assert "no linear layer of the body is called lm_head" in runner.error(*LORA, "model.lora.target_modules=[lm_head]")
    assert "Set model.lora.rank" in runner.error("model.lora.quantize=true")
    runner.train(*LORA)
    assert "model.lora.rank: 4 -> unset" in runner.error("algorithm.kl.coef=0.3")


@layouts("single", "ddp", "zero2")
def test_qlora_trains_on_the_rounded_weights_and_exports_what_it_trained(runner, layout):
    folder = tiny.save("llama", runner.path / "start", hidden_size=64, intermediate_size=128)
    settings = [*ADAM, *LORA, *layout, "model.lora.quantize=true", f"model.path={folder}"]
    runner.launch(*settings, before=ON_A_NEWER_CPU)
    shutil.copytree("run/model", "after-two")
    run = runner.launch(*settings, "train.steps=3")
    run.assert_close_run(
        runner.train(*settings, "train.steps=3", "strategy=single", "cluster.processes=1", name="alone")
    )
    assert "packed attention, fused head" in runner.err
    rounded, exact = plain(folder, **quantization(torch.device("cpu"))).dequantize(torch.float32), plain(folder)
    samples = [sample for sample in run.samples() if sample["step"] == 3]
    found, wrong = (oracle.grpo_loss(plain("after-two"), samples, reference=r, kl_coef=0.3) for r in (rounded, exact))
    assert [run.steps()[2]["loss"], run.steps()[2]["kl"]] == pytest.approx([each.item() for each in found], rel=1e-3)
    assert run.steps()[2]["kl"] != pytest.approx(wrong[1].item(), rel=0.05)


@layouts("single", "zero2")
def test_qlora_in_bf16(runner, layout):
    folder = tiny.save("qwen2", runner.path / "start", hidden_size=64, intermediate_size=128)
    settings = [*ADAM, *LORA, *layout, "model.lora.quantize=true", f"model.path={folder}", "strategy.precision=bf16"]
    first, second = runner.launch(*settings).steps()
    assert first["kl"] == 0 < second["kl"]
    assert second["sampler_gap"] < 0.05


def test_no_optional_backend_is_needed_unless_asked_for(runner):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['peft', 'bitsandbytes', 'deepspeed', 'accelerate']))"
    code = f"{blocked}; from rlhf.run import main; sys.exit(main({runner.arguments()!r}))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


ROWS = "model.lora.trainable_token_indices=[2,4,60,61]"
ENDS = "model.lora.modules_to_save=[embed_tokens,lm_head]"
ROWS_AND_NORMS = f"{ROWS} model.lora.modules_to_save=[norm,input_layernorm]"


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", ROWS_AND_NORMS),
        ("llama", "model.lora.modules_to_save=[lm_head]"),
        ("qwen2", f"{ROWS} model.lora.modules_to_save=[lm_head,mlp]"),
        ("phi with a head bias", ROWS),
        ("phi with a head bias", ENDS),
        ("gemma2 with soft caps", ROWS),
        ("gpt2", "model.lora.modules_to_save=[wte]"),
        ("lfm2, a convolutional hybrid", ROWS),
        ("qwen2_moe with a window", "model.lora.modules_to_save=[experts]"),
        ("nemotron_h", "model.lora.modules_to_save=[out_proj]"),
        ("qwen3_moe", "model.lora.modules_to_save=[gate]"),
    ],
)
def test_token_rows_and_whole_modules_train_as_in_plain_peft(runner, family, more):
    folder = tiny.save(family, runner.path / "start")
    settings = [*ADAM, *LORA, f"model.path={folder}", *more.split()]
    untrained = runner.train(*settings, "optimizer.lr=0", "train.steps=1", name="untrained")
    runner.train(*settings, "train.steps=1")
    run = runner.train(*settings, "train.steps=3")
    assert "fused head" in runner.err
    assert run.steps()[0]["kl"] == 0 < run.steps()[2]["kl"]

    def adapted(trained):
        return PeftModel.from_pretrained(plain(folder), trained.path / "adapter", is_trainable=True).eval()

    replay(run, adapted(untrained), adapted(run), reference=plain(folder), kl_coef=0.3)
    exported, start = plain(run.path / "model"), plain(folder)
    assert_same_logits(exported, adapted(run))
    assert_same_logits(Pretrained(job(f"model.path={run.path / 'adapter'}").model).load_network(), exported)
    assert exported.num_parameters() == start.num_parameters()
    trained = sum(tensor.numel() for key, tensor in run.state().items() if key.startswith("weight/"))
    assert Pretrained(job(*settings).model).size.adapter_per_rank * 4 == trained
    if more.startswith(ROWS) and "lm_head" not in more:
        moved = (exported.lm_head.weight != start.lm_head.weight).any(1)
        assert moved.nonzero().flatten().tolist() == [2, 4, 60, 61]


@pytest.mark.parametrize("more", [ROWS_AND_NORMS, ENDS], ids=["rows", "whole"])
@layouts("fsdp", "zero2", "zero3")
def test_token_rows_and_whole_modules_under_strategies_and_across_a_resume(runner, layout, more):
    settings = [*UNEVEN, *LORA, *more.split(), "train.steps=3"]
    runner.launch(*settings, *layout, "train.steps=1")
    runner.launch(*settings, *layout).assert_close_run(runner.train(*settings, name="alone"))


@pytest.mark.parametrize("more", [ROWS_AND_NORMS, ENDS], ids=["rows", "whole"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_engines_are_sent_the_weights_that_are_exported(runner, family, more):
    settings = [*ADAM, *LORA, f"model.path={tiny.save(family, runner.path / 'start')}", *more.split()]
    run, given = runner.train(*settings), job(*settings)
    strategy = given.strategy.chosen(1).build(given.cluster.ranks(), given.optimizer)
    policy = strategy.train(LanguageModelSpec(Pretrained(given.model)))
    for name, weight in policy.weights().items():
        weight.copy_(run.state()[name])
    torch.testing.assert_close(dict(named_full_weights(policy, torch.float32, as_in_files=True)), run.weights())
    assert policy.parts()[0].is_tied == (family == "llama")


@pytest.mark.parametrize("more", [ROWS, ENDS], ids=["rows", "whole"])
def test_token_rows_and_whole_modules_in_bf16_on_4_bit_weights_with_a_critic(runner, more):
    folder = tiny.save("qwen2", runner.path / "start", hidden_size=64, intermediate_size=128)
    settings = [*ADAM, *LORA, more, "model.lora.quantize=true", f"model.path={folder}", "strategy.precision=bf16"]
    first, second = runner.train("algorithm=ppo", *settings).steps()
    assert first["kl"] == 0 != second["kl"]
    assert second["sampler_gap"] < 0.05


@pytest.mark.parametrize("more", [ROWS, ENDS], ids=["rows", "whole"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_scorer_with_trained_embeddings_is_exported_as_it_was_trained(runner, family, more):
    folder = tiny.save(family, runner.path / "start")
    settings = [f"model.path={folder}", "model.lora.rank=2", more]
    run = runner.learn("reward_model", *settings)
    again = runner.learn("reward_model", "model.path=run/model", "train.steps=1", name="again")
    assert again.lines()[0]["eval/loss"] == pytest.approx(run.lines()[-1]["eval/loss"], rel=1e-4)
    exported = AutoModelForSequenceClassification.from_pretrained(run.path / "model")
    assert not exported.model.embed_tokens.weight.equal(plain(folder).model.embed_tokens.weight)
    base = AutoModelForSequenceClassification.from_pretrained(folder, config=exported.config)
    assert_same_logits(exported, PeftModel.from_pretrained(base, run.path / "adapter"))


def test_mistakes_in_rows_and_modules_are_named(runner):
    def error(setting, *more):
        return runner.error(*LORA, f"model.lora.{setting}", *more)

    assert "Did you mean embed_tokens?" in error("modules_to_save=[embed_token]")
    assert "no module that can be trained whole is called layers.0" in error("modules_to_save=[layers.0]")
    assert "leaves LoRA no layer" in error("modules_to_save=[mlp,self_attn]")
    assert "name it in model.lora.modules_to_save" in error("target_modules=[embed_tokens]")
    assert f"ids end at {len(tiny.TOKENS) - 1}" in error(f"trainable_token_indices=[{len(tiny.TOKENS)}]")
    tiny.save("phi with a head bias", runner.path / "biased", tie_word_embeddings=True)
    assert "would drop the bias" in error("modules_to_save=[lm_head]", "model.path=biased")
    tiny.save("llama", runner.path / "wide", hidden_size=64, intermediate_size=128)
    assert "held in 4 bits" in error("modules_to_save=[mlp]", "model.path=wide", "model.lora.quantize=true")


def test_a_tie_that_peft_would_break_is_refused(runner, monkeypatch):
    monkeypatch.setattr("peft.tuners.tuners_utils.EMBEDDING_LAYER_NAMES", [])
    assert "can't keep this model's head tied" in runner.error(*LORA, ENDS)
