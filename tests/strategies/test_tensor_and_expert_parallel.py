import pytest
import torch
from transformers import AutoModelForCausalLM

from support import tiny
from support.layouts import UNEVEN, case, settings
from support.replay import ADAM, replay

MOE = "qwen3_moe"
IN_SEVERAL_PASSES = [*ADAM, "train.batch_size=3", "train.micro_batch_tokens=32", "algorithm.kl.coef=0.3"]


def start(runner, family, **changes):
    return f"model.path={tiny.save(family, runner.path / 'start', **changes)}"


def held_shapes(*names):
    """Has each rank print the shapes with which it computes, of the first layer's weights of these names."""
    return f"""
import sys
from rlhf.train.update import Trainer
update = Trainer.update
def spy(trainer, *arguments):
    layer = trainer.learner.parts()[0].layers()[0]
    print("held", [list(layer.get_parameter(name).shape) for name in {names!r}], file=sys.stderr)
    return update(trainer, *arguments)
Trainer.update = spy
"""


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        case("tensor", "qwen3"),
        case("tensor", "phi with a head bias"),
        case("tensor", "gemma2 with soft caps"),
        case("tensor sharded", "qwen2"),
        case("expert", MOE),
        case("expert", "granitemoehybrid, with mamba"),
        case("expert", "gpt_oss, a moe with sinks"),
        case("expert sharded", MOE),
        case("tensor expert", "qwen2_moe with a window"),
    ],
)
def test_the_gradient_is_that_of_plain_transformers(runner, layout, family):
    run = runner.launch(*IN_SEVERAL_PASSES, start(runner, family), *layout, "model.gradient_checkpointing=true")
    reference = AutoModelForCausalLM.from_pretrained("start", attn_implementation="eager")
    replay(run, runner.path / "start", reference=reference, kl_coef=0.3)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "more",
    [
        "model.lora.rank=4",
        "optimizer.kind=torch.optim.Adafactor optimizer.eps=1e-8",
        "model.balance_loss_coef=0.5 algorithm.ema_decay=0.5",
    ],
)
def test_heads_and_experts_are_split_and_other_features_still_work(runner, more):
    same = [*UNEVEN, "train.steps=4", "algorithm.kl.coef=0.3", start(runner, MOE), *more.split()]
    attention = "self_attn.o_proj.base_layer.weight" if "lora" in more else "self_attn.o_proj.weight"
    experts = "mlp.experts.base_layer.base_layer.down_proj" if "lora" in more else "mlp.experts.down_proj"
    run = runner.launch(*same, *settings("tensor expert"), before=held_shapes(attention, experts))
    assert "held [[32, 16], [2, 32, 16]]" in runner.err
    torch.testing.assert_close(run.state(), runner.train(*same, name="alone").state(), rtol=1e-3, atol=1e-5)


@pytest.mark.ranks
def test_a_checkpoint_moves_between_all_layouts(runner):
    same = [*UNEVEN, "algorithm.kl.coef=0.3", start(runner, MOE)]
    for steps, name in enumerate(["single", "tensor", "expert sharded", "tensor sharded", "expert", "single"], 1):
        run = runner.launch(*same, f"train.steps={steps}", *settings(name))
        assert steps == 1 or f"Resuming after step {steps - 1}" in runner.err
    run.assert_close_run(runner.train(*same, "train.steps=6", name="unbroken"))


@pytest.mark.ranks
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(runner):
    same = [*UNEVEN, start(runner, MOE), *settings("tensor expert")]
    runner.launch(*same, "train.steps=1")
    runner.launch(*same, "train.steps=2").assert_same_run(runner.launch(*same, "train.steps=2", name="unbroken"))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("qwen2", "cluster.processes=4 strategy.tensor_parallel=4", "must divide the model's 2 key-value heads"),
        ("gpt2", "cluster.processes=2 strategy.tensor_parallel=2", "has no plan that splits the attention"),
        ("gpt_oss, a moe with sinks", "cluster.processes=2 strategy.tensor_parallel=2", "has no plan that splits"),
        ("qwen2", "cluster.processes=2 strategy.expert_parallel=2", "has no experts"),
        (MOE, "cluster.processes=3 strategy.expert_parallel=3", "must divide the model's 4 experts"),
        (MOE, "strategy.expert_parallel=2", "must divide the number of processes, 1"),
        (
            MOE,
            "cluster.processes=4 strategy.shard_size=2 strategy.expert_parallel=4",
            "must divide strategy.shard_size",
        ),
        (MOE, "cluster.processes=2 strategy.tensor_parallel=2 strategy.context_parallel=2", "tensor_parallel=4 must"),
    ],
)
def test_a_dry_run_refuses_a_split_that_cant_work(runner, family, overrides, message):
    assert message in runner.error(start(runner, family), *overrides.split(), "dry_run=true")
