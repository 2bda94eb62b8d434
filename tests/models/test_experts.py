import pytest
import torch
from peft import PeftModel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from rlhf.models.full_weights import named_full_weights
from rlhf.models.lora import quantization
from rlhf.models.pretrained import Pretrained
from rlhf.models.spec import LanguageModelSpec
from rlhf.train.loop import TrainingLoop
from support import tiny
from support.layouts import UNEVEN, case, layouts
from support.replay import ADAM, replay
from support.settings import job

LORA = ["model.lora.rank=4", "algorithm.kl.coef=0.3"]
QWEN, GPT_OSS, GRANITE = "qwen2_moe with a window", "gpt_oss, a moe with sinks", "granitemoehybrid, with mamba"
WIDE = {"hidden_size": 64, "shared_expert_intermediate_size": 64}  # as 4-bit layers need
IDS = torch.tensor([[5, 6, 7, 8, 9]])


def start(runner, family, **changes):
    return f"model.path={tiny.save(family, runner.path / 'start', **changes)}"


def plain(folder="start", **options):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)


def adapted(run, base):
    return PeftModel.from_pretrained(base, run.path / "adapter", is_trainable=True).eval()


class Products(TorchDispatchMode):
    """Records the types that the experts multiply, and counts how often a stack of them is merged or cast."""

    def __init__(self, shape=None):
        super().__init__()
        self.shape, self.types, self.conversions = shape, set(), 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten._grouped_mm.default:
            self.types |= {args[0].dtype, args[1].dtype}
        if operator in (torch.ops.aten.baddbmm.default, torch.ops.aten._to_copy.default):
            self.conversions += result.shape == self.shape
        return result


@pytest.mark.parametrize(
    "more", [[], LORA, [*LORA, "model.lora.modules_to_save=[experts]"]], ids=["all", "lora", "whole"]
)
def test_bf16_reaches_the_experts_in_training_and_in_decoding(runner, monkeypatch, more):
    products, step = Products(), TrainingLoop._step

    def watched_step(*args):  # the checks at start-up are made in fp32
        with products:
            return step(*args)

    monkeypatch.setattr(TrainingLoop, "_step", watched_step)
    assert runner.train(start(runner, GPT_OSS), "strategy.precision=bf16", *more).steps()[0]["grad_norm"] > 0
    assert products.types == {torch.bfloat16}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_longer_responses_merge_the_experts_no_more_often(runner, precision):
    def conversions(tokens):
        settings = [start(runner, GPT_OSS), *LORA, f"strategy.precision={precision}", "train.steps=1"]
        with Products((4, 32, 96)) as products:
            run = runner.train(*settings, f"generator.max_new_tokens={tokens}", name=f"run-{tokens}")
        assert max(len(sample["completion_ids"]) for sample in run.samples()) == tokens
        return products.conversions

    assert conversions(6) == conversions(12) > 0


@pytest.mark.parametrize("checkpointing", ["true", "selective"])
def test_adapted_experts_are_recomputed(runner, checkpointing):
    settings = [*ADAM, *LORA, start(runner, GPT_OSS), f"model.gradient_checkpointing={checkpointing}"]
    untrained = runner.train(*settings, "optimizer.lr=0", "train.steps=1", name="untrained")
    run = runner.train(*settings)
    assert "Recomputing whole layers" not in runner.err
    replay(run, adapted(untrained, plain()), adapted(run, plain()), reference=plain(), kl_coef=0.3)


@pytest.mark.parametrize(
    ("layout", "family", "checkpointing"),
    [
        case("fsdp", GPT_OSS, "selective"),
        case("fsdp on three", "nemotron_h", "true"),
        case("zero2", QWEN, "false"),
        case("zero3", GPT_OSS, "false"),
        case("zero3", GRANITE, "true"),
    ],
)
def test_adapted_experts_under_strategies_and_across_a_resume(runner, layout, family, checkpointing):
    settings = [*UNEVEN, *LORA, start(runner, family), f"model.gradient_checkpointing={checkpointing}"]
    runner.launch(*settings, *layout, "train.steps=2")
    runner.launch(*settings, *layout).assert_close_run(runner.train(*settings, name="alone"))


@layouts("single", "fsdp", "zero3")
def test_adapted_experts_in_bf16(runner, layout):
    settings = [start(runner, QWEN), "strategy.precision=bf16", "model.lora.target_modules=[experts]"]
    first, second = runner.launch(*ADAM, *LORA, *layout, *settings).steps()
    assert first["kl"] == 0 < second["kl"]
    assert second["sampler_gap"] < 0.05


@pytest.mark.parametrize("family", [QWEN, GPT_OSS, GRANITE, "nemotron_h"])
def test_engines_are_sent_the_experts_that_are_exported(runner, family):
    settings = [*ADAM, *LORA, start(runner, family)]
    run, given = runner.train(*settings), job(*settings)
    strategy = given.strategy.chosen(1).build(given.cluster.ranks(), given.optimizer)
    policy = strategy.train(LanguageModelSpec(Pretrained(given.model)))
    for name, weight in policy.weights().items():
        weight.copy_(run.state()[name])
    sent = dict(named_full_weights(policy, torch.float32, as_in_files=False))
    torch.testing.assert_close(sent, adapted(run, plain()).merge_and_unload().state_dict())


@layouts("fsdp", "zero3")
def test_an_engine_samples_with_the_adapted_experts_of_a_sharded_policy(runner, layout):
    settings = [*ADAM, *LORA, start(runner, GPT_OSS), "train.steps=3"]
    run = runner.launch(*settings, *layout, "generator.placement=own", "generator.engines=1")
    run.assert_close_run(runner.train(*settings, name="alone"))


@pytest.mark.parametrize(("family", "sizes"), [(QWEN, WIDE), ("nemotron_h", {"hidden_size": 64})])
def test_qlora_adapts_experts_as_plain_peft_does_on_the_rounded_weights(runner, family, sizes):
    def rounded():
        return plain(**quantization(torch.device("cpu"))).dequantize(torch.float32)

    settings = [*ADAM, *LORA, start(runner, family, **sizes), "model.lora.quantize=true"]
    untrained = runner.train(*settings, "optimizer.lr=0", "train.steps=1", name="untrained")
    run = runner.train(*settings)
    assert any(".experts.lora_B" in key for key in run.state())
    replay(run, adapted(untrained, rounded()), adapted(run, rounded()), reference=rounded(), kl_coef=0.3)
    found, expected = plain(run.path / "model")(IDS).logits, adapted(run, rounded())(IDS).logits
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_scorer_with_adapted_experts_is_exported_as_it_was_trained(runner):
    run = runner.learn("reward_model", start(runner, QWEN), "model.lora.rank=2")
    again = runner.learn("reward_model", "model.path=run/model", "train.steps=1", name="again")
    assert any(".experts.lora_B" in key for key in run.state())
    assert again.lines()[0]["eval/loss"] == pytest.approx(run.lines()[-1]["eval/loss"], rel=1e-4)
