"""Every optimizer computes what it would on a plain model in one process, under every strategy, and resumes exactly."""

import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from rlhf.strategies.muon import StackedMuon
from rlhf.strategies.optimizer import OptimizerSettings
from rlhf.strategies.whole_weights import measure_state
from support import oracle, tiny
from support.layouts import case, layouts

LION = f"{Path(__file__).parents[2]}/examples/lion.py:Lion"
LR, DECAY, EPS = 0.01, 0.1, 1e-3
SHORT = [f"optimizer.lr={LR}", f"optimizer.weight_decay={DECAY}", "train.steps=3", "checkpoint.every=1"]
KINDS = {
    "muon": ["optimizer.kind=muon", f"optimizer.eps={EPS}"],
    "adamw_8bit": ["optimizer.kind=adamw_8bit", f"optimizer.eps={EPS}", "optimizer.kwargs.min_8bit_size=256"],
    "sgd": ["optimizer.kind=torch.optim.SGD", "optimizer.kwargs.momentum=0.9"],
    "adafactor": ["optimizer.kind=torch.optim.Adafactor", "optimizer.kwargs.eps=[1e-4,1e-3]"],
    "lion": [f"optimizer.kind={LION}"],
}
# Muon orthogonalises in bf16, 8-bit Adam rounds its moments and Lion takes signs, so rounding tips a few numbers.
TOLERANCE = {"muon": 0.03, "adamw_8bit": 0.01, "sgd": 1e-4, "adafactor": 1e-4, "lion": 0.03}

COUNTING = """
import torch

class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__([{"params": params}, {"params": []}], {"lr": lr, "calls": 0})

    def step(self):
        group = self.param_groups[0]
        group["calls"] += 1
        self.state["scale"] = self.state.get("scale", 1) * 0.9
        for weight in group["params"]:
            state = self.state[weight]
            state.setdefault("start", weight.detach().clone())
            state["past"] = [weight.grad.clone(), state.get("past", [0, 1])[1] / 3]
            pull = (weight - state["start"]) * state["past"][1] * self.state["scale"]
            weight.data = weight.data - group["lr"] * (weight.grad + pull) / len(range(group["calls"]))

class Growing(torch.optim.SGD):
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        self.state[weight].setdefault("past", []).append(weight.grad)

class Late(torch.optim.SGD):
    def step(self):
        state = self.state[self.param_groups[0]["params"][0]]
        state["steps"] = state.get("steps", 0) + 1
        if state["steps"] == 4:
            state["late"] = 1

class Forwarding(torch.optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)

class Opaque(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["projector"] = object()
"""


def plain_optimizers(kind, network):
    vectors = [weight for weight in network.parameters() if weight.ndim == 1]
    matrices = [weight for weight in network.parameters() if weight.ndim > 1]
    groups = [{"params": matrices, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0}]
    if kind == "muon":
        inner = [weight for weight in network.model.layers.parameters() if weight.ndim == 2]
        groups[0]["params"] = [weight for weight in matrices if weight not in set(inner)]
        muon = torch.optim.Muon(inner, LR, DECAY, adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW(groups, LR, eps=EPS)]
    if kind == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        return [AdamW8bit(groups, LR, eps=EPS, min_8bit_size=256)]
    if kind == "lion":
        return [runpy.run_path(LION.removesuffix(":Lion"))["Lion"](groups, LR)]
    return [torch.optim.SGD(groups, LR, 0.9) if kind == "sgd" else torch.optim.Adafactor(groups, LR, eps=(1e-4, 1e-3))]


def assert_plain_training(run, model_folder, kind):
    """Trains a plain model on the run's own samples."""
    network, trained = (AutoModelForCausalLM.from_pretrained(each) for each in (model_folder, run.path / "model"))
    vector = lambda model: torch.nn.utils.parameters_to_vector(model.parameters()).detach()  # noqa: E731
    start, optimizers = vector(network), plain_optimizers(kind, network)
    for line in run.steps():
        samples = [sample for sample in run.samples() if sample["step"] == line["step"]]
        for sample in samples:
            sample["old_logprobs"] = oracle.logprobs(
                network, sample["prompt_ids"], sample["completion_ids"], 1
            ).detach()
        network.zero_grad()
        oracle.grpo_loss(network, samples)[0].backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        for optimizer in optimizers:
            optimizer.step()
    assert oracle.relative_error(vector(trained) - start, vector(network) - start) < TOLERANCE[kind]


def assert_resumes(train, *given):
    whole = train(*given, name="whole")
    train(*given, "train.steps=1")
    resumed = train(*given)
    resumed.assert_same_run(whole)
    torch.testing.assert_close(resumed.state(), whole.state(), rtol=0, atol=0)
    return resumed


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_gives_the_plain_weights_and_resumes_bit_for_bit(runner, model_folder, kind):
    assert_plain_training(assert_resumes(runner.train, *SHORT, *KINDS[kind]), model_folder, kind)


@pytest.mark.parametrize(
    ("layout", "kind"),
    [case("fsdp", "muon"), case("fsdp", "adamw_8bit"), case("zero2", "adamw_8bit"), case("zero3", "muon")],
)
def test_it_does_so_on_two_ranks(runner, model_folder, layout, kind):
    assert_plain_training(assert_resumes(runner.launch, *SHORT, *KINDS[kind], *layout), model_folder, kind)


@layouts("ddp", "fsdp on three", "fsdp offloaded", "hybrid", "zero1", "zero2 offloaded", "zero3 on three")
def test_an_optimizer_of_whole_matrices_moves_between_layouts(runner, model_folder, layout):
    given = [*SHORT, *KINDS["adafactor"]]
    runner.train(*given, "train.steps=1")
    runner.launch(*given, *layout, "train.steps=2")
    assert_plain_training(runner.train(*given), model_folder, "adafactor")


def test_plain_numbers_and_nested_state_resume_and_so_does_a_policy_that_has_not_stepped(runner):
    (runner.path / "mine.py").write_text(COUNTING)
    given = ["algorithm=ppo", "algorithm.critic.warmup_steps=1", "optimizer.kind=mine.py:Counting", "train.steps=3"]
    state = assert_resumes(runner.train, *given, "optimizer.lr=0.1").state()
    weight = "network.model.norm.weight"
    assert (state[f"optimizer.group0.calls/{weight}"], state[f"critic/optimizer.group0.calls/{weight}"]) == (8, 12)


def test_muon_takes_the_layers_matrices_and_each_expert_on_its_own(runner):
    model = tiny.save("gpt_oss, a moe with sinks", runner.path / "experts")
    state = runner.train(f"model.path={model}", "optimizer.kind=muon", "train.steps=1").state()
    by_muon = {key.split(".layers.0.")[-1] for key in state if "momentum_buffer/" in key and ".layers.1." not in key}
    assert by_muon == {
        *(f"self_attn.{part}_proj.weight" for part in "qkvo"),
        *("mlp.router.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    }
    torch.manual_seed(0)
    stack = torch.nn.Parameter(torch.randn(3, 4, 8))
    apart = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack]
    ours, theirs = StackedMuon([stack], LR), torch.optim.Muon(apart, LR, adjust_lr_fn="match_rms_adamw")
    for _ in range(2):
        stack.grad = torch.randn_like(stack)
        for matrix, gradient in zip(apart, stack.grad, strict=True):
            matrix.grad = gradient
        ours.step(), theirs.step()
    assert stack.equal(torch.stack(apart))


def test_an_adapter_is_trained_by_muon(runner):
    state = assert_resumes(runner.train, "model.lora.rank=2", "optimizer.kind=muon").state()
    assert {key.partition("/")[0] for key in state} == {
        "weight",
        "step",
        "optimizer.momentum_buffer",
        "optimizer_entries",
    }


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("adamw", (8, 8)), ("muon", (4, 8)), ("adamw_8bit", (2.04, 2.04)), ("torch.optim.SGD", (0, 0)), (LION, (4, 4))],
)
def test_the_state_is_measured(kind, expected):
    usual = {"schedule": "constant", "warmup_steps": 0, "betas": (0.9, 0.999), "eps": 1e-8, "max_grad_norm": None}
    assert measure_state(OptimizerSettings(kind=kind, lr=LR, weight_decay=0, **usual)) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["optimizer.kind=moun"], "Did you mean muon?"),
        (["optimizer.kind=torch.optim.Sgd"], "torch.optim has no class Sgd"),
        (["optimizer.kind=no_such.Optimizer"], "there is no module no_such"),
        (["optimizer.kwargs.amsgrad=true"], "optimizer.kind=torch.optim.AdamW"),
        (["optimizer.kind=muon", "optimizer.kwargs.lr=1"], "Set optimizer.lr"),
        (["optimizer.kind=muon", "optimizer.kwargs.momentun=1"], "momentun"),
        (["optimizer.kind=torch.optim.Adam", "optimizer.eps=1e-6"], "Set optimizer.kwargs.eps"),
        (["optimizer.kind=torch.optim.LBFGS"], "closure"),
        (["optimizer.kind=mine.py:Counting", "optimizer.weight_decay=0.1"], "weight_decay"),
        (["optimizer.kind=torch.optim.Muon"], "Choose muon"),
        (["optimizer.kind=mine.py:Growing"], "its state grows"),
        (["optimizer.kind=mine.py:Opaque"], "can't hold optimizer.projector"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_at_the_start(runner, given, message):
    (runner.path / "mine.py").write_text(COUNTING)
    assert message in runner.error(*given)
    assert not runner.folder().path.exists()


def test_another_optimizer_cannot_take_over_a_checkpoint(runner):
    runner.train("train.steps=1")
    assert "holds the state of adamw" in runner.error("optimizer.kind=muon", "checkpoint.allow_changes=true")


def test_a_subclass_gets_the_runs_settings_and_not_its_own_defaults_or_the_checkpoints(runner):
    (runner.path / "mine.py").write_text(COUNTING)
    runs = []
    for first, then in [("torch.optim.AdamW", "torch.optim:AdamW"), ("mine.py:Forwarding", "./mine.py:Forwarding")]:
        runner.train(f"optimizer.kind={first}", "train.steps=1", name=str(len(runs)))
        changed = ["optimizer.kwargs.betas=[0.5,0.5]", "checkpoint.allow_changes=true"]
        runs.append(runner.train(f"optimizer.kind={then}", *changed, name=str(len(runs))))
    runs[1].assert_same_run(runs[0])
    assert (
        runs[0]
        .state(1)["weight/network.model.norm.weight"]
        .allclose(runner.train("train.steps=1").state()["weight/network.model.norm.weight"], rtol=0, atol=1e-6)
    )


def test_state_that_appears_late_is_not_dropped_in_silence(runner):
    (runner.path / "mine.py").write_text(COUNTING)
    runner.train("optimizer.kind=mine.py:Late", "train.steps=4")
    assert "other entries" in runner.error("optimizer.kind=mine.py:Late", "train.steps=5")
