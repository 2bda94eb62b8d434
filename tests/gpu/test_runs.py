"""The real command on one GPU. NCCL takes one rank a GPU, so every strategy has a single rank here."""

import statistics

import pytest
from transformers import AutoModelForCausalLM

from rlhf.generators.cuda_graphs import _warn_once
from support import oracle, tiny
from support.replay import ADAM, replay

pytestmark = pytest.mark.gpu

STRATEGIES = [
    "single",
    "ddp",
    "fsdp",
    "fsdp strategy.offload=true",
    "deepspeed strategy.stage=1",
    "deepspeed strategy.stage=2",
    "deepspeed strategy.stage=2 strategy.offload_optimizer=true",
    "deepspeed strategy.stage=3",
    "deepspeed strategy.stage=3 strategy.offload_optimizer=true strategy.offload_parameters=true",
]
MAIN = ["single", "fsdp", "deepspeed strategy.stage=3"]
LONG = ["generator.max_new_tokens=40", "train.micro_batch_tokens=128", "algorithm.kl.coef=0.3"]


@pytest.fixture(autouse=True)
def fresh_warnings():
    _warn_once.cache_clear()


def on(strategy):
    return [*f"strategy={strategy}".split(), "cluster.processes=1"]


def assert_first_step_is_near_the_oracle(run, folder):
    network = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    oracle.grpo_loss(network, [sample for sample in run.samples() if sample["step"] == 1])[0].backward()
    assert run.steps()[0]["grad_norm"] == pytest.approx(float(oracle.gradient(network).norm()), rel=0.05)
    assert all(line["sampler_gap"] < 0.05 and line["skipped_updates"] == 0 for line in run.steps())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fp32_equals_the_oracle(runner, model_folder, strategy):
    run = runner.train(*ADAM, *LONG, *on(strategy), "strategy.precision=fp32")
    assert "head=triton attention=torch layers=liger decoding=triton" in runner.err
    replay(run, model_folder, reference=AutoModelForCausalLM.from_pretrained(model_folder), kl_coef=0.3)


@pytest.mark.parametrize(
    ("strategy", "family"),
    [*((strategy, "llama") for strategy in STRATEGIES[1:]), *(("single", family) for family in tiny.FAMILIES)],
)
def test_bf16_takes_the_kernels_and_stays_near_the_oracle(runner, strategy, family):
    folder = tiny.save(family, runner.path / "start")
    run = runner.train(*LONG, *on(strategy), f"model.path={folder}")
    assert "bfloat16 compute. Kernels: head=triton" in runner.err
    assert ("decoding=triton" in runner.err) == (family in tiny.PACKED)
    assert "moe" in family or "without CUDA graphs" not in runner.err
    assert all("soft cap" in line for line in runner.err.splitlines() if "Not using" in line)
    assert_first_step_is_near_the_oracle(run, folder)


@pytest.mark.parametrize("checkpointing", ["false", "selective"])
def test_gradient_checkpointing_works_with_the_kernels(runner, model_folder, checkpointing):
    run = runner.train(*LONG, *on("single"), f"model.gradient_checkpointing={checkpointing}")
    assert_first_step_is_near_the_oracle(run, model_folder)


@pytest.mark.parametrize("strategy", MAIN)
def test_a_deterministic_run_resumes_bit_for_bit(runner, strategy):
    settings = [*LONG, *on(strategy), "deterministic=true"]
    whole = runner.train(*settings, "train.steps=4", name="whole")
    runner.train(*settings, "train.steps=2")
    runner.train(*settings, "train.steps=4").assert_same_run(whole)


@pytest.mark.parametrize(
    ("strategy", "extra"),
    [*((strategy, "model.lora.quantize=false") for strategy in MAIN), ("single", "model.lora.quantize=true")],
)
def test_lora_trains_with_the_kernels(runner, strategy, extra):
    folder = tiny.save("mistral with a window", runner.path / "start", hidden_size=64, intermediate_size=128)
    run = runner.train(*LONG, *on(strategy), f"model.path={folder}", "model.lora.rank=4", extra, "train.steps=3")
    assert "Not using" not in runner.err
    assert "without CUDA graphs" not in runner.err
    assert "layers=liger decoding=triton" in runner.err
    first, _, last = run.steps()
    assert first["kl"] < 1e-6 < last["kl"]
    assert last["sampler_gap"] < 0.05


def test_it_learns(runner):
    run = runner.train(*on("single"), "train.steps=40", "algorithm.group_size=16", "optimizer.lr=1e-2")
    rewards = [line["reward"] for line in run.steps()]
    assert statistics.mean(rewards[:2]) < 0.3 < 0.8 < statistics.mean(rewards[-5:])
