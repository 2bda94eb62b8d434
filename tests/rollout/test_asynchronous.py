import collections

import pytest

from support.engines import QUICK, assert_responses_go_on_under_new_weights
from support.layouts import case
from support.online_oracle import Oracle
from support.replay import ADAM

pytestmark = pytest.mark.ranks

LOOSE = [*ADAM, "generator.max_gap=null"]


def versions(run):
    return [sorted({s["version"] for s in run.samples() if s["step"] == line["step"]}) for line in run.steps()]


@pytest.mark.parametrize(
    ("layout", "correction"),
    [case("single", "truncate"), case("single", "mask"), case("fsdp", "mask_response")],
)
def test_stale_samples_are_weighted_by_the_version_that_drew_them(runner, model_folder, layout, correction):
    settings = [f"algorithm.correction={correction}", "algorithm.correction_range=[0.8,1.2]", "train.steps=4"]
    run = runner.launch(*LOOSE, *settings, *layout, "algorithm.max_staleness=2", "deterministic=true", before=QUICK)
    assert versions(run) == [[0], [0], [0], [1]]
    assert [line["staleness"] for line in run.steps()] == [0, 1, 2, 2]
    assert 0 < run.steps()[1]["correction_fraction"] < 1
    Oracle(correction=(correction, 0.8, 1.2)).check(run, model_folder)


def test_new_weights_do_not_wait_for_responses_under_way(runner, model_folder):
    assert_responses_go_on_under_new_weights(runner, model_folder, *ADAM, "generator.max_rows=16", before=QUICK)


WAITS_FOR_THE_NEXT_BATCH = """
import pathlib
from rlhf.train.update import Trainer
from support.processes import wait_until
update = Trainer.update
def patient(self, groups, clock, epochs):
    wait_until(lambda: len(pathlib.Path("scored").read_text()) == min(clock.done + 2, clock.total))
    return update(self, groups, clock, epochs)
Trainer.update = patient
"""


def test_the_next_batch_is_generated_and_scored_during_the_update(runner):
    runner.set_reward(
        "def score(completions):\n    open('scored', 'a').write('.')\n    return list(map(len, completions))"
    )
    run = runner.launch(*LOOSE, "algorithm.max_staleness=1", "train.steps=3", before=QUICK + WAITS_FOR_THE_NEXT_BATCH)
    assert versions(run) == [[0], [0], [1]]


def test_each_prompt_is_trained_on_once_across_a_stop(runner):
    settings = [*LOOSE, "algorithm.max_staleness=3", "train.batch_size=2", "train.steps=5", f"data.eval={runner.data}"]
    stops = "from rlhf.train.loop import TrainingLoop\nstep = TrainingLoop._step\nimport os\n"
    stops += "TrainingLoop._step = lambda loop: os.kill(os.getpid(), 15) if loop.position.step == 2 else step(loop)"
    assert runner.start(*settings, before=QUICK + stops).wait() == 143
    run = runner.launch(*settings, before=QUICK)
    assert collections.Counter(sample["label"] for sample in run.samples()) == dict.fromkeys(range(10), 4)
    assert versions(run)[:3] == [[0], [0], [2]]
    assert min(min(each) for each in versions(run)[2:]) == 2


def test_resampling_never_uses_a_batch_that_is_too_stale(runner):
    runner.set_reward("def score(answer, **_): return [n % 2 if a % 3 == 0 else 1 for n, a in enumerate(answer)]")
    settings = [*LOOSE, "algorithm.resample_rounds=9", "train.batch_size=1", "train.steps=12"]
    run = runner.launch(*settings, "algorithm.max_staleness=1", before=QUICK)
    assert {line["staleness"] for line in run.steps()} == {0, 1}
    in_step = runner.train(*settings, name="synchronous")
    assert [sample["label"] for sample in run.samples()] == [sample["label"] for sample in in_step.samples()]
