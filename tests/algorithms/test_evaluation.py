"""`algorithm=evaluate`."""

import math
import statistics

import pytest

from rlhf.rollout.evaluation import standard_error
from support import vision
from support.layouts import layouts
from support.runs import read_jsonl, write_jsonl

EVALUATE = "algorithm=evaluate"


@pytest.fixture
def sets(runner):
    other = write_jsonl(runner.path / "other.jsonl", [{"prompt": f"Write {n}", "answer": n} for n in range(5)])
    return [f"data.eval={{first:{runner.data},second:{other}}}", "eval.samples=4", "eval.pass_reward=0.1"]


def means(line):
    return {name: value for name, value in line.items() if name.startswith("eval/") and not name.endswith("_stderr")}


@pytest.mark.parametrize(("part", "settings"), [("model", []), ("adapter", ["model.lora.rank=2"])])
def test_an_export_gets_what_its_run_logged(runner, sets, part, settings):
    trained = runner.train(*sets, *settings, name="trained")
    (line,) = runner.train(EVALUATE, *sets, f"model.path={trained.path / part}").lines()
    assert means(line) == pytest.approx(means(trained.lines()[-1]))
    assert {"eval/first/pass@4", "eval/second/reward"} <= line.keys()


def test_each_mean_has_the_standard_error_of_its_prompts(runner, sets):
    run = runner.train(EVALUATE, *sets, "generator.eos_token_ids=[10,11,12,13,14,15,16,17]")
    (line,), outputs = run.lines(), read_jsonl(run.path / "outputs.jsonl")
    assert [each["set"] for each in outputs] == ["eval/first"] * 40 + ["eval/second"] * 20
    groups = [outputs[start : start + 4] for start in range(0, 40, 4)]
    for name, of_group in {
        "reward": lambda group: statistics.mean(each["reward"] for each in group),
        "finished": lambda group: statistics.mean(each["finished"] for each in group),
        "pass@4": lambda group: any(each["reward"] >= 0.1 for each in group),
    }.items():
        values = list(map(of_group, groups))
        assert line[f"eval/first/{name}"] == pytest.approx(statistics.mean(values))
        assert line[f"eval/first/{name}_stderr"] == pytest.approx(statistics.stdev(values) / math.sqrt(10))
        assert line[f"eval/first/{name}_stderr"] > 0
    assert {name for name in means(line) if f"{name}_stderr" not in line} == {
        f"eval/{name}/response_tokens" for name in ("first", "second")
    }


def test_the_standard_error_leaves_out_what_is_missing():
    assert standard_error([[1, None], [], [None], [3]]) == pytest.approx(1)
    assert standard_error([[1, 2, 3], []]) is None


def test_only_the_held_out_data_is_read(runner, model_folder):
    given = [EVALUATE, f"model.path={model_folder}", f"data.eval={runner.data}", "generator.max_new_tokens=4"]
    assert runner.main([*given, "dry_run=true"]) == 0, runner.err
    assert runner.main([*given, "output_dir=run"]) == 0, runner.err
    (line,) = runner.folder().lines()
    assert (line["rows"], line["eval/accuracy_stderr"]) == (10, pytest.approx(line["eval/reward_stderr"]))
    assert "data.train" not in runner.err
    own = ["reward=function", f"reward.function.path={runner.reward}:score", "output_dir=own"]
    assert runner.main([*given, *own]) == 0, runner.err
    assert runner.main([EVALUATE, *own]) == 1
    assert "add data.eval=FILE" in runner.err


def test_a_holdout_is_the_trainings(runner):
    logged = runner.train("data.holdout=4", name="trained").lines()[0]
    assert means(runner.train(EVALUATE, "data.holdout=4").lines()[0]) == means(logged)
    assert "needs held-out data" in runner.error(EVALUATE, name="other")


def test_a_finished_evaluation_is_neither_repeated_nor_taken_for_another(runner, sets):
    lines = runner.train(EVALUATE, *sets).lines()
    assert runner.train(EVALUATE, *sets).lines() == lines
    assert "eval.samples" in runner.error(EVALUATE, *sets, "eval.samples=2")


def test_images_are_shown(runner):
    vision.write_pictures(runner.path)
    data = write_jsonl(runner.path / "pictures.jsonl", vision.PROMPTS)
    given = [f"data.train={data}", f"data.eval={data}", "eval.samples=4"]
    trained = runner.train(*given, f"model.path={vision.save('qwen3_vl', runner.path / 'start')}", name="trained")
    run = runner.train(EVALUATE, *given[1:], f"model.path={trained.path / 'model'}")
    assert means(run.lines()[0]) == pytest.approx(means(trained.lines()[-1]))
    assert read_jsonl(run.path / "outputs.jsonl")[4]["images"] == [str(runner.path / "0.png")]


@layouts("ddp on three")
def test_several_processes_give_the_same(runner, sets, layout):
    alone, spread = runner.train(EVALUATE, *sets, name="alone"), runner.launch(EVALUATE, *sets, *layout)
    assert spread.lines()[0] == pytest.approx(alone.lines()[0])
    assert read_jsonl(spread.path / "outputs.jsonl") == read_jsonl(alone.path / "outputs.jsonl")
