from collections import Counter

import pytest

from rlhf.data.order import RowOrder
from rlhf.rollout.curriculum import Curriculum, CurriculumSettings
from support.layouts import UNEVEN, layouts

# Prompts 0 to 2 are always solved, 3 to 5 never, and the other four sometimes.
REWARD = """
def score(completions, answer, **_):
    return [float(n < 3) if n < 6 else float(place % 2) for place, n in enumerate(answer)]
"""
GIVEN = ["algorithm.curriculum.weight=0.1", "train.batch_size=3", "train.steps=10"]


class Alone:
    def gather(self, work):
        return [work()]


def drawn(run, after=0):
    """The number of each group's prompt, by step."""
    groups = {(each["step"], each["group"]): each["label"] for each in run.samples() if each["step"] > after}
    return list(groups.values())


def test_a_constant_prompt_is_drawn_by_its_weight_until_it_varies_again():
    order, curriculum = RowOrder(40, 4, seed=0), Curriculum(CurriculumSettings(weight=0.25), 40, 4, 0, Alone())

    def share_of_the_first_half():
        batches = [curriculum.take(order) for _ in range(1000)]
        assert {len(batch) for batch in batches} == {4}
        return sum(row < 20 for batch in batches for row in batch) / 4000

    curriculum.observe({row: row < 20 for row in range(40)})
    assert share_of_the_first_half() == pytest.approx(0.5, abs=0.01)  # the step hasn't ended
    assert curriculum.on_step_end([], {}) == {"curriculum/constant_prompts": 0.5}
    assert share_of_the_first_half() == pytest.approx(0.25 / 1.25, abs=0.02)
    curriculum.observe(dict.fromkeys(range(20), False))
    curriculum.on_step_end([], {})
    assert share_of_the_first_half() == pytest.approx(0.5, abs=0.01)


def test_a_batch_is_filled_although_every_prompt_is_constant():
    curriculum = Curriculum(CurriculumSettings(weight=0.01), 3, 8, 0, Alone())
    curriculum.observe(dict.fromkeys(range(3), True))
    curriculum.on_step_end([], {})
    assert len(curriculum.take(RowOrder(3, 8, seed=0))) == 3


def test_a_blend_keeps_its_weights():
    order, plain = (RowOrder(2020, 128, seed=0, blend=[(20, 1), (2000, 1)]) for _ in range(2))
    curriculum = Curriculum(CurriculumSettings(weight=0.1), 2020, 128, 0, Alone())
    assert [curriculum.take(order) for _ in range(3)] == [plain.take() for _ in range(3)]


def test_one_that_is_added_to_a_run_is_told_to_begin_anew(runner):
    runner.train()
    assert "with model.path=" in runner.error(GIVEN[0], "train.steps=3", "checkpoint.allow_changes=true")


@pytest.mark.parametrize("more", [[], ["algorithm.resample_rounds=1"]])
def test_a_run_draws_the_prompts_that_teach_and_resumes_exactly(runner, more):
    runner.set_reward(REWARD)
    whole = runner.train(*GIVEN, *more, name="whole")
    assert whole.steps()[-1]["curriculum/constant_prompts"] == 0.6
    assert Counter(number >= 6 for number in drawn(whole, after=4))[True] >= 14  # of 18, where 7 would be by chance
    runner.set_reward(REWARD.replace("**_):", "trainer_state, **_):\n    assert trainer_state.global_step != 6"))
    runner.error(*GIVEN, *more)
    runner.set_reward(REWARD)
    runner.train(*GIVEN, *more).assert_same_run(whole)


@layouts("fsdp on three")
def test_ranks_draw_what_one_process_does(runner, layout):
    runner.set_reward(REWARD)
    expected = runner.train(*UNEVEN, *GIVEN, name="alone")
    runner.launch(*UNEVEN, *GIVEN, *layout, "train.steps=6")
    assert drawn(runner.train(*UNEVEN, *GIVEN)) == drawn(expected)


@pytest.mark.ranks
def test_asynchronous_rollouts_follow_it(runner):
    runner.set_reward(REWARD)
    run = runner.launch(*GIVEN, "algorithm.max_staleness=1")
    assert run.steps()[-1]["curriculum/constant_prompts"] == 0.6
    assert Counter(number >= 6 for number in drawn(run, after=5))[True] >= 11  # of 15


def test_a_curriculum_that_could_do_nothing_is_pointed_out(runner):
    assert "algorithm.curriculum compares" in runner.error(*GIVEN, "algorithm.group_size=1", "algorithm=reinforce_pp")
    runner.train(GIVEN[0])
    assert "from the second epoch" in runner.err
