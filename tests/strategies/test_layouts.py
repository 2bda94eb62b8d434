import pytest
import torch
from transformers import AutoModelForCausalLM

from support import tiny
from support.engines import QUICK
from support.layouts import UNEVEN, case, layouts
from support.oracle import relative_error
from support.replay import ADAM, replay

DETAILED_REWARD = """
def score(completions, log_extra, log_metric):
    log_extra("length", [len(text) for text in completions])
    log_metric("length", sum(map(len, completions)) / len(completions))
    return [None if "e" in text else sum(map(str.isdigit, text)) / 6 for text in completions]
"""
POISON = """
import itertools, math, os
from rlhf.objectives.policy_gradient import PolicyGradient
from rlhf.types import Sum
calls, objective = itertools.count(1), PolicyGradient.__call__
def poisoned(*arguments):
    sums = objective(*arguments)
    factor = math.nan if next(calls) == 2 and os.environ.get("RANK", "1") == "1" else 1
    return sums | {"loss": Sum(sums["loss"].value * factor, "tokens")}
PolicyGradient.__call__ = poisoned
"""


@layouts()
def test_every_layout_gives_the_run_of_one_process(runner, layout):
    runner.set_reward(DETAILED_REWARD)
    settings = [*UNEVEN, "algorithm.kl.coef=0.3", "algorithm.mini_batches=2", f"data.eval={runner.data}"]
    alone = runner.train(*settings, name="alone")
    norms = [line["grad_norm"] for line in alone.steps()]
    assert min(norms) < 3 < max(norms)
    assert len({len(sample["completion_ids"]) for sample in alone.samples()}) == 6
    runner.launch(*settings, *layout).assert_close_run(alone)
    assert "Traceback" not in runner.err
    assert "UserWarning" not in runner.err


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        *(case("fsdp", family) for family in tiny.FAMILIES),
        *(case("fsdp context", family) for family in tiny.PACKED if family not in tiny.RECURRENT),
        *(case("zero3", family) for family in tiny.FAMILIES),
        *(case(name, family) for name in ("ddp", "zero2") for family in ("qwen2_moe with a window", *tiny.PLAIN)),
    ],
)
def test_every_family_equals_the_oracle(runner, layout, family):
    folder = tiny.save(family, runner.path / "start")
    settings = [*ADAM, "train.batch_size=3", "train.micro_batch_tokens=32", "algorithm.kl.coef=0.3"]
    run = runner.launch(*settings, f"model.path={folder}", *layout)
    assert ("packed attention" in runner.err) == (family in tiny.PACKED)
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    replay(run, folder, reference=reference, kl_coef=0.3)


@pytest.mark.parametrize("checkpointing", ["true", "false"])
@layouts("fsdp context", "zero3 context")
def test_gradient_checkpointing_changes_nothing(runner, model_folder, layout, checkpointing):
    replay(runner.launch(*ADAM, f"model.gradient_checkpointing={checkpointing}", *layout), model_folder)


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["gemma4, which shares keys among layers", "gemma3 with vision"])
def test_gradients_are_reduced_once_an_update_even_in_bf16_with_unused_weights(runner, family):
    spy = """
import sys, torch.distributed as dist
reduce = dist.reduce_scatter_single
dist.reduce_scatter_single = lambda *args, **options: print("<scattered>", file=sys.stderr) or reduce(*args, **options)
"""
    same = [*UNEVEN, "train.steps=1", "train.micro_batch_tokens=16", "strategy.precision=bf16", "cluster.processes=2"]
    same.append(f"model.path={tiny.save(family, runner.path / 'start')}")
    runs, counts = [], []
    for when in ("pass", "update"):
        runs.append(runner.launch(*same, f"strategy.sync_gradients={when}", before=spy, name=when))
        counts.append(runner.err.count("<scattered>"))
    assert counts[1] == 2 * (1 + (4 if "gemma4" in family else 2)) < counts[0] / 2
    assert runs[1].samples() == runs[0].samples()
    found, expected = (torch.cat([t.flatten() for k, t in run.state().items() if "exp_avg/" in k]) for run in runs)
    assert relative_error(found, expected) < 1e-4


@layouts("ddp", "fsdp", "zero1", "zero2", "zero3", "fsdp context on four")
def test_updates_with_little_or_nothing_to_compute_hang_nobody(runner, layout):
    runner.set_reward(
        "def score(completions, answer, trainer_state):\n"
        "    return [len(text) + n % 4 if a % 3 == 0 and trainer_state.global_step != 2 else 0\n"
        "            for n, (text, a) in enumerate(zip(completions, answer))]"
    )
    settings = [*UNEVEN, "algorithm.mini_batches=6", "generator.max_new_tokens=1"]
    alone = runner.train(*settings, name="alone")
    assert alone.steps()[2]["grad_norm"] == 0
    runner.launch(*settings, *layout).assert_close_run(alone)


@layouts("ddp", "fsdp", "zero1", "zero2", "zero3", "zero2 offloaded", "zero3 offloaded")
def test_a_non_finite_gradient_on_one_rank_is_skipped_by_all(runner, layout):
    settings = [*ADAM, "train.steps=3", "algorithm.kl.coef=0.1"]
    run = runner.launch(*settings, *layout, before=POISON)
    assert [line["skipped_updates"] for line in run.steps()] == [0, 1, 0]
    run.assert_close_run(runner.launch(*settings, name="alone", before=POISON))


@pytest.mark.parametrize(
    ("layout", "checkpointing"),
    [case("ddp", "auto"), case("fsdp", True), case("fsdp context", "auto"), case("zero2", True), case("zero3", False)],
)
def test_bf16_compute_keeps_fp32_masters(runner, layout, checkpointing):
    settings = ["algorithm.kl.coef=0.1", "generator.top_k=3", "train.steps=1"]
    layout = [*layout, f"model.gradient_checkpointing={checkpointing}"]
    run = runner.launch(*settings, "strategy.precision=bf16", *layout)
    (line,), (exact,) = run.steps(), runner.train(*settings, name="exact").steps()
    assert line["kl"] == 0
    assert line["sampler_gap"] < 0.05
    assert line["grad_norm"] != pytest.approx(exact["grad_norm"], rel=1e-4)  # so the passes were in bf16
    assert line["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.5)
    assert not any(weight.equal(weight.bfloat16().float()) for weight in run.weights().values() if weight.ndim > 1)
    assert {str(tensor.dtype) for tensor in run.state().values()} == {"torch.float32"}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        case("single", more=["fsdp on three"]),
        case("fsdp", more=["single"]),
        case("hybrid", more=["ddp"]),
        case("ddp", more=["fsdp context"]),
        case("fsdp offloaded", more=["hybrid"]),
        case("fsdp", more=["zero3 on three"]),
        case("zero3", more=["single"]),
        case("zero2", more=["fsdp on three"]),
        case("zero3 offloaded", more=["zero1"]),
        case("zero1", more=["zero3 offloaded"]),
        case("single", more=["zero2 offloaded"]),
    ],
)
def test_a_checkpoint_resumes_under_another_layout(runner, first, second):
    settings = [*UNEVEN, "algorithm.kl.coef=0.3"]
    runner.launch(*settings, "train.steps=2", *first)
    run = runner.launch(*settings, *second)
    assert "Resuming after step 2" in runner.err
    run.assert_close_run(runner.train(*settings, name="unbroken"))


@layouts("fsdp on three", "zero3 on three")
def test_a_replica_lasts_only_for_the_rollout(runner, layout):
    spy = """
import gc, torch
from rlhf.train.update import Trainer
update = Trainer.update
def checked(*arguments):
    plain = [each for each in gc.get_objects() if type(each) is torch.nn.Parameter and each.ndim == 2]
    assert not [each for each in plain if not each.is_meta and each.untyped_storage().nbytes() > 4]
    print("checked", file=__import__("sys").stderr)
    return update(*arguments)
Trainer.update = checked
"""
    runner.launch("algorithm.kl.coef=0.1", *layout, before=spy)
    assert runner.err.count("checked") == 6


@pytest.mark.ranks
@pytest.mark.parametrize("family", ["llama with dynamic rope", "lfm2, a convolutional hybrid"])
def test_context_parallelism_refuses_the_plain_path_and_recurrent_layers(runner, family):
    folder = tiny.save(family, runner.path / "start")
    launch = runner.start(f"model.path={folder}", "cluster.processes=2", "strategy.context_parallel=2")
    assert launch.wait() == 1
    assert launch.err.count("strategy.context_parallel needs packed attention") == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("strategy=single cluster.processes=2", "runs one process, not 2"),
        ("cluster.processes=3 strategy.context_parallel=2", "context_parallel=2 must divide"),
        ("cluster.processes=4 strategy.shard_size=3", "shard_size=3 must divide"),
        ("strategy.stage=3", "strategy.stage needs strategy=deepspeed"),
        ("strategy=deepspeed strategy.offload_parameters=true", "needs strategy.stage=3"),
        ("cluster.processes=2 model.lora.rank=2 model.lora.quantize=true", "can't be sharded"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_anything_starts(runner, overrides, message):
    assert message in runner.error(*overrides.split())
    assert not (runner.path / "run").exists()


def test_a_missing_backend_names_its_extra(runner, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "-e '.[deepspeed]'" in runner.error("strategy=deepspeed")
    assert "-e '.[lora]'" in runner.error("model.lora.rank=2")


SOME_GROUPS_TEACH_NOTHING = """
def score(completions, answer):
    return [sum(map(str.isdigit, text)) + len(text) if a % 3 else 0 for text, a in zip(completions, answer)]
"""


@pytest.mark.parametrize(
    ("layout", "extra"),
    [
        case("ddp on three", "algorithm.whiten=true reward.function.normalize=true"),
        case("ddp", "algorithm.kl.coef=0.3 algorithm.kl.controller=adaptive algorithm.kl.target=1e-3"),
        case("ddp on three", "algorithm.max_staleness=1 generator.engines=2 generator.max_gap=null deterministic=true"),
    ],
)
def test_resampled_groups_and_a_steps_statistics_are_those_of_one_process(runner, layout, extra):
    runner.set_reward(SOME_GROUPS_TEACH_NOTHING)
    settings = [*ADAM, "train.steps=3", "algorithm.resample_rounds=2", "algorithm.mini_batches=3", *extra.split()]
    alone, run = runner.launch(*settings, name="alone", before=QUICK), runner.launch(*settings, *layout, before=QUICK)
    assert any(line["drawn_groups"] > line["kept_groups"] for line in alone.steps())
    assert run.samples() == alone.samples()
    for ours, theirs in zip(run.lines(), alone.lines(), strict=True):
        del ours["train_tokens"], theirs["train_tokens"]  # each rank computes the prompts' common start
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(run.weights(), alone.weights(), rtol=1e-4, atol=1e-5)
