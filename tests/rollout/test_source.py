import itertools
from contextlib import closing

import pytest

from rlhf.generators.hf import HFGenerator
from rlhf.rollout.evaluation import EvalSettings
from support.processes import wait_until
from support.servers import Server

# Only prompts whose answer is a multiple of 3 give a group of unequal rewards.
PICKY = "def score(completions, answer): return [n % 2 if a % 3 == 0 else 1 for n, a in enumerate(answer)]"


def labels_by_step(run):
    steps = itertools.groupby(run.samples(), lambda sample: sample["step"])
    return [[sample["label"] for sample in samples][::4] for _, samples in steps]


def test_groups_with_equal_rewards_are_replaced_by_the_next_prompts(runner):
    runner.set_reward(PICKY)
    plain = runner.train("train.batch_size=2", "train.steps=15", name="plain")
    run = runner.train("train.batch_size=2", "train.steps=3", "algorithm.resample_rounds=9")
    batches = iter(labels_by_step(plain))
    for line, labels in zip(run.steps(), labels_by_step(run), strict=True):
        drawn = []
        while sum(label % 3 == 0 for label in drawn) < 2:
            drawn += next(batches)
        assert labels == [label for label in drawn if label % 3 == 0][:2]
        assert (line["drawn_groups"], line["kept_groups"], line["constant_groups"]) == (len(drawn), 2, 0)
        assert line["reward"] == sum(0.5 if label % 3 == 0 else 1 for label in drawn[:2]) / 2
        assert line["response_tokens"] > 4 * 5 * len(drawn)


def test_dapo_penalises_length_but_keeps_no_group_for_that_alone(runner):
    runner.set_reward(PICKY)
    ends = f"generator.eos_token_ids={list(range(10, 24))}".replace(" ", "")
    run = runner.train("algorithm=dapo", "algorithm.resample_rounds=9", ends)
    assert {sample["label"] % 3 for sample in run.samples()} == {0}
    assert {sample["reward/length_penalty"] for sample in run.samples()} == {0, -1}
    for sample in run.samples():
        assert sample["reward"] == sample["reward/function"] - (len(sample["completion_ids"]) == 6)


def test_resampling_is_bounded_and_resumes_exactly(runner):
    runner.set_reward(PICKY)
    settings = ["algorithm=dapo", "algorithm.resample_rounds=1", "train.batch_size=1"]
    whole = runner.train(*settings, "train.steps=12", name="whole")
    assert {(line["drawn_groups"], line["kept_groups"]) for line in whole.steps()} == {(1, 1), (2, 1), (2, 0)}
    runner.train(*settings, "train.steps=3")
    runner.train(*settings, "train.steps=12").assert_same_run(whole)


@pytest.mark.parametrize(
    ("reward", "setting", "cause"),
    [
        ("0", "generator.top_k=1", "raise generator.temperature"),
        ("0", "generator.eos_token_ids=[]", "Every response is cut off"),
        ("0.5", "generator.stop=[a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q,r,s,t,u,v,w,x,y,z]", "Every response earns 0.5"),
        ("None", "seed=0", "No response gets a reward"),
    ],
)
def test_many_steps_of_constant_groups_are_reported_once_with_a_cause(runner, reward, setting, cause):
    runner.set_reward(f"def score(completions): return [{reward}] * len(completions)")
    runner.train(
        "train.steps=11", "train.batch_size=1", "generator.max_new_tokens=3", "algorithm.group_size=8", setting
    )
    (warning,) = (line for line in runner.err.splitlines() if "For 10 steps" in line)
    assert cause in warning


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    settings = EvalSettings(samples=5, pass_reward=0.5, max_new_tokens=None, temperature=None, top_p=None, top_k=None)
    groups = [[0, 0.5, None, 1, 0.4], [0, 0, 0, 0, 0], [0, 0, 2, 0, 0]]
    expected = {}
    for k in (1, 2, 4, 5):
        subsets = [subset for group in groups for subset in itertools.combinations(group, k)]
        expected[f"pass@{k}"] = sum(any((r or 0) >= 0.5 for r in subset) for subset in subsets) / len(subsets)
    assert settings.pass_rates(groups) == pytest.approx(expected)


def test_evaluation_has_its_own_sampling_and_leaves_training_alone(runner):
    runner.set_reward("def score(completion_ids): return [ids[0] % 2 for ids in completion_ids]")
    common = [f"data.eval={{held:{runner.data}}}", "eval.samples=4", "generator.eos_token_ids=[]"]
    sampled, greedy = (
        runner.train(*common),
        runner.train(*common, "eval.top_k=1", "eval.max_new_tokens=9", name="greedy"),
    )
    assert sampled.steps() == greedy.steps()
    sampled, greedy = sampled.lines()[0], greedy.lines()[0]
    assert sampled["eval/held/reward"] == pytest.approx(sampled["eval/held/pass@1"])
    assert sampled["eval/held/pass@1"] < sampled["eval/held/pass@2"] < sampled["eval/held/pass@4"]
    assert greedy["eval/held/pass@1"] == greedy["eval/held/pass@4"]
    assert (sampled["eval/held/response_length"], greedy["eval/held/response_length"]) == (6, 9)
    assert "leaves 233 tokens" in runner.error(*common, "eval.max_new_tokens=250", name="long")


def test_a_reward_server_scores_groups_while_others_are_generated_and_changes_nothing_by_that(runner, monkeypatch):
    def lengths(seen):
        return {"rewards": [sum(map(ord, query)) % 7 for query in seen.body["query"]]}

    def patient(generator, advance, step=HFGenerator.step):
        wait_until(lambda: len(generator._rows) == 4 or server.seen)
        return step(generator, advance)

    with closing(Server(lengths)) as server:
        settings = ["reward=remote", f"reward.remote.url={server.url}", "generator.max_rows=4"]
        at_the_end = runner.train(*settings, "deterministic=true", name="late")
        server.seen.clear()
        monkeypatch.setattr(HFGenerator, "step", patient)
        runner.train(*settings).assert_same_run(at_the_end)
    assert sum(len(seen.body["query"]) for seen in server.seen) == 2 * 16
