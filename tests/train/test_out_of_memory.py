"""A run that runs out of memory ends with the weights of one that doesn't."""

import pytest

from rlhf.generators.decoders import SharedPromptDecoder, TransformersCacheDecoder
from rlhf.models.language_model import LanguageModel
from support import tiny
from support.layouts import case
from support.replay import ADAM

GIVEN = [*ADAM, "train.steps=3", "algorithm.mini_batches=2", "algorithm.kl.coef=0.1"]

# Memory is short from the fourth pass on, so that there are finished steps and half-made gradients to lose.
FAULT = """
import os, torch
from rlhf.generators.decoders import SharedPromptDecoder, TransformersCacheDecoder
from rlhf.models.language_model import LanguageModel

def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")

def is_this_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

def forward(self, batch, temperature, plain=LanguageModel.forward, passes=[]):
    passes += [None] * torch.is_grad_enabled()
    is_short = is_this_rank() and len(passes) > 3 and len(batch.response_lengths) > 1
    if WHERE == "one sequence":
        is_short = is_this_rank() and len(passes) > 3 and self.recomputation is not True and torch.is_grad_enabled()
    if is_short and WHERE in ("forward", "one sequence") or WHERE == "always":
        fail()
    if is_short and WHERE == "backward" and torch.is_grad_enabled():
        hook = self.layers()[0].register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
        try:
            return plain(self, batch, temperature)
        finally:
            hook.remove()
    return plain(self, batch, temperature)

LanguageModel.forward = forward

for kind in (SharedPromptDecoder, TransformersCacheDecoder):
    def prefill(self, running, joining, *others, plain=kind.prefill):
        if WHERE == "prefill" and is_this_rank() and len(running) + len(joining) > 3:
            fail()
        return plain(self, running, joining, *others)

    def prepare(self, rows, *others, plain=kind.prepare):
        if WHERE == "decoding" and is_this_rank() and sum(len(row.token_ids) for row in rows) > 9:
            fail()
        return plain(self, rows, *others)

    kind.prefill, kind.prepare = prefill, prepare
"""


def fault(where):
    return f"WHERE = {where!r}\n{FAULT}"


@pytest.fixture
def short_of_memory(monkeypatch):
    """Puts the fault into this process, until the test ends."""

    def inject(where):
        monkeypatch.setattr(LanguageModel, "forward", LanguageModel.forward)
        for kind in (SharedPromptDecoder, TransformersCacheDecoder):
            monkeypatch.setattr(kind, "prefill", kind.prefill)
            monkeypatch.setattr(kind, "prepare", kind.prepare)
        exec(fault(where), {})

    return inject


@pytest.mark.parametrize("where", ["forward", "backward", "prefill", "decoding"])
def test_one_process_goes_on_at_once(runner, short_of_memory, where):
    expected = runner.train(*GIVEN, name="undisturbed")
    short_of_memory(where)
    runner.train(*GIVEN).assert_close_run(expected)
    assert "ran out of memory" in runner.err
    assert "Starting again" not in runner.err


@pytest.mark.parametrize("where", ["prefill", "decoding"])
def test_a_model_on_the_plain_path_is_sampled_in_smaller_batches(runner, short_of_memory, where):
    model = f"model.path={tiny.save(next(iter(tiny.PLAIN)), runner.path / 'plain')}"
    expected = runner.train(*ADAM, model, name="undisturbed")
    short_of_memory(where)
    runner.train(*ADAM, model).assert_close_run(expected)
    assert "Generation ran out of memory" in runner.err


def test_the_size_is_remembered_by_later_steps_and_by_a_resumed_run(runner, short_of_memory):
    expected = runner.train(*GIVEN, "train.steps=5", name="undisturbed")
    short_of_memory("forward")
    runner.train(*GIVEN)
    assert runner.err.count("passes now have at most") == 1
    runner.train(*GIVEN, "train.steps=5").assert_close_run(expected)
    assert "ran out of memory" not in runner.err
    assert "out_of_memory.jsonl" in runner.err


def test_an_offline_run_and_its_evaluation_keep_each_pair_whole(runner, monkeypatch):
    expected, plain = runner.learn("dpo", name="undisturbed"), LanguageModel.forward

    def forward(self, batch, temperature):
        if len(batch.response_lengths) > 2:
            raise MemoryError
        return plain(self, batch, temperature)

    monkeypatch.setattr(LanguageModel, "forward", forward)
    run = runner.learn("dpo")
    assert run.lines()[-1] == pytest.approx(expected.lines()[-1], rel=1e-4, abs=1e-6)
    assert all(weight.allclose(expected.weights()[name], atol=1e-5) for name, weight in run.weights().items())


def test_one_sequence_that_is_too_long_is_recomputed(runner, short_of_memory):
    expected = runner.train(*GIVEN, name="undisturbed")
    short_of_memory("one sequence")
    runner.train(*GIVEN).assert_close_run(expected)
    assert "goes on with gradient checkpointing" in runner.err


def test_a_run_ends_when_nothing_is_left_to_try(runner, short_of_memory):
    short_of_memory("always")
    assert "It can't be split. Set strategy.context_parallel" in runner.error()


@pytest.mark.parametrize(
    ("layout", "where"),
    [
        *(case("ddp", where) for where in ("forward", "backward")),
        *(case("fsdp", where) for where in ("forward", "backward", "decoding")),
        case("zero2", "backward"),
    ],
)
def test_one_rank_of_two_runs_out(runner, layout, where):
    given = [*ADAM, "train.steps=3", "algorithm.mini_batches=2", "train.batch_size=2", "checkpoint.every=1"]
    expected = runner.train(*given, name="undisturbed")
    runner.launch(*given, *layout, before=fault(where)).assert_close_run(expected)
    assert "ran out of memory" in runner.err
    assert ("Starting again" in runner.err) == ("strategy=ddp" not in layout and where != "decoding")


@pytest.mark.ranks
def test_a_sharded_teacher_beside_a_whole_student_hangs_nobody(runner, model_folder):
    in_teacher = (
        fault("nowhere")
        + """
def forward(self, batch, temperature, plain=LanguageModel.forward):
    if is_this_rank() and not torch.is_grad_enabled() and len(batch.response_lengths) > 1:
        fail()
    return plain(self, batch, temperature)
LanguageModel.forward = forward
"""
    )
    given = [*ADAM, "algorithm=distill", f"algorithm.teacher.path={model_folder}"]
    run = runner.launch(*given, "strategy=ddp", "cluster.processes=2", before=in_teacher)
    assert "Starting again" in runner.err
    run.assert_close_run(runner.train(*given, name="undisturbed"))


@pytest.mark.ranks
def test_choices_that_were_made_for_speed_are_undone(runner):
    """A CPU's run makes none, so this one is told to."""
    tuned = """
import dataclasses, torch
from rlhf.strategies.fsdp import FSDPLearner
from rlhf.train import preflight
faster = lambda plan: plan.strategy.model_copy(update={"sync_gradients": "update"})
preflight.tuned = lambda plan: dataclasses.replace(plan, strategy=faster(plan))
def step(learner, lr, plain=FSDPLearner.step):
    if learner._deferring:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return plain(learner, lr)
FSDPLearner.step = step
"""
    run = runner.launch(*ADAM, "cluster.processes=2", before=tuned)
    assert "no longer chooses" in runner.err
    run.assert_close_run(runner.train(*ADAM, name="undisturbed"))


def test_running_out_with_the_last_few_rows_only_halves_later_batches(runner, monkeypatch):
    sizes, prepare = [], SharedPromptDecoder.prepare

    def late(decoder, rows, *others):
        sizes.append(len(rows))
        if 1 < len(rows) < 8 and None not in sizes:
            sizes.append(None)
            raise MemoryError
        return prepare(decoder, rows, *others)

    monkeypatch.setattr(SharedPromptDecoder, "prepare", late)
    runner.train(f"generator.eos_token_ids=[{','.join(map(str, range(10, 30)))}]", "generator.max_new_tokens=12")
    assert 4 < max(sizes[sizes.index(None) + 1 :]) <= 8
