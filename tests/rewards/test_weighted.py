import pytest
import torch

from rlhf.errors import UserError
from support.layouts import layouts
from support.settings import response


@pytest.fixture
def of_values(scored, function):
    def of_values(values, **changes):
        return scored([response("a")] * len(values), function=function(f"def f(**_): return {values}", **changes))

    return of_values


def test_clipping_comes_before_the_weight(of_values):
    scores = of_values([-5, 0.5, None, 9, 2], clip=[0, 2], weight=2)
    assert scores.values == [0, 1, None, 4, 4]
    assert scores.columns["reward/function/raw"] == [-5, 0.5, None, 9, 2]
    assert (scores.metrics["reward/function"], scores.metrics["reward/function/clipped"]) == (1.125, 0.5)


def test_normalising_follows_clipping_and_leaves_the_metrics_in_the_rewards_units(of_values):
    scores = of_values([1, None, 3, 50], clip=[0, 5], normalize=True, weight=3)
    assert scores.values == pytest.approx([-3, None, 0, 3])
    assert scores.columns["reward/function/raw"] == [1, None, 3, 50]
    assert [scores.metrics[name] for name in ("reward", "reward/function", "reward/function/std")] == [9, 3, 2]


@pytest.mark.parametrize(("values", "expected"), [([0.1] * 3, [0] * 3), ([4], [0]), ([None], [None])])
def test_scores_without_spread_become_exactly_0(of_values, values, expected):
    assert of_values(values, normalize=True).values == expected


@pytest.mark.parametrize(("clip", "message"), [([2, 1], "lower bound"), (5, "lowest,highest")])
def test_bad_bounds(of_values, clip, message):
    with pytest.raises(UserError, match=message):
        of_values([1], clip=clip)


@layouts("ddp")
def test_statistics_are_the_whole_steps_and_evaluation_keeps_its_units(runner, layout):
    runner.set_reward("def score(completions, answer): return [n if n else float('nan') for n in answer]")
    settings = ["reward.function.normalize=true", "reward.function.fallback=10", "train.batch_size=10", "train.steps=1"]
    folder = runner.launch(*settings, "train.sample_groups=10", f"data.eval={runner.data}", *layout)
    raw = torch.tensor([sample["label"] or 10 for sample in folder.samples()], dtype=torch.float64)
    assert [sample["reward"] for sample in folder.samples()] == pytest.approx(((raw - 5.5) / raw.std()).tolist())
    evaluation, step, _ = folder.lines()
    assert (evaluation["eval/reward"], step["reward"], step["reward/function/fallbacks"]) == (5.5, 5.5, 4)
