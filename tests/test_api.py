import asyncio
import re
import signal
from pathlib import Path

import numpy as np
import pytest

from rlhf import api
from rlhf.agent import Environment, Step
from rlhf.api import Result, UserError, compose, run


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / 6 for text in completions]


async def digits_later(completions, **_):
    await asyncio.sleep(0)
    return digits(completions)


def digits_in_a_loop_of_its_own(completions, **_):
    return asyncio.run(digits_later(completions))


class Echo(Environment):
    async def step(self, action):
        await asyncio.sleep(0)
        return Step(action, reward=len(action))


def interrupting(completions, **_):
    signal.raise_signal(signal.SIGINT)


def test_a_run_from_python_is_the_command_lines(runner):
    config = compose(
        *runner.arguments(name="python"), {"reward.function.path": digits, "train": {"steps": np.int64(3)}}
    )
    assert (config["train.steps"], config["algorithm.group_size"]) == (3, 4)
    result = run(config)
    runner.folder("python").assert_same_run(runner.train("train.steps=3"))
    assert [line["step"] for line in result.metrics()] == [1, 2, 3]
    assert (result.samples(), result.outputs()) == (runner.folder().samples(), [])
    assert result.model == runner.path / "python/model"


def test_generating_gives_outputs_and_no_model(runner):
    result = run(compose(*runner.arguments("algorithm=generate")))
    assert [line["answer"] for line in result.outputs()] == list(range(10))
    assert result.model is None


def test_one_config_keeps_its_dated_folder_and_so_resumes(runner):
    config = compose(*runner.arguments(), {"output_dir": None})
    first, second = run(config), run(config)
    assert first == second
    assert first.output_dir.parent == runner.path / "outputs"
    assert [line["step"] for line in second.metrics()] == [1, 2]


def test_a_config_can_be_varied():
    config = compose("recipe=quickstart", {"seed": 3})
    varied = compose(config, {"train.steps": 5})
    assert {key for key in config if varied[key] != config[key]} == {"train.steps", "output_dir"}


def test_a_result_opens_any_runs_folder(runner):
    samples = runner.train().samples()
    assert (Result("run").samples(), Result("run").model) == (samples, runner.path / "run/model")


def test_only_a_config_runs():
    with pytest.raises(UserError, match=re.escape("run(compose(...))")):
        run("recipe=quickstart")


def test_the_callers_root_logger_repeats_no_line(runner, caplog):
    run(compose(*runner.arguments()))
    assert [record for record in caplog.records if record.name.startswith("rlhf")] == []


def test_values_from_python_are_not_parsed():
    texts = {
        "data.system_prompt": "${oc.env:HOME}, [a] \\n",
        "generator.stop": ["${x}", "a,b"],
        "model.revision": "1.50",
    }
    config = compose(texts | {"data.train": Path("a,b.jsonl"), "reward": ["math", "format"]})
    assert {key: config[key] for key in texts} == texts
    assert (config["data.train"], config["reward.format.kind"]) == ("a,b.jsonl", "format")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"optimzer.lr": 1}, "Did you mean optimizer.lr?"),
        ({"optimizer.lr": -1}, "optimizer.lr=-1"),
        ({"reward.function.path": lambda completions: 0}, "Define it at the top level"),
        ({"data.train": {1, 2}}, "Data goes in a file"),
        (["seed=1"], "Unpack it"),
    ],
)
def test_composing_refuses_mistakes(setting, message):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(setting)


def test_a_failed_run_raises_its_cause(runner):
    with pytest.raises(UserError, match=r"there is no file .*absent\.jsonl"):
        run(compose(*runner.arguments(f"data.train={runner.path}/absent.jsonl")))


def test_ctrl_c_stays_an_interrupt(runner):
    with pytest.raises(KeyboardInterrupt):
        run(compose(*runner.arguments(), {"reward.function.path": interrupting}))


@pytest.mark.filterwarnings("ignore:coroutine 'digits_later' was never awaited")
@pytest.mark.parametrize("reward", [digits_later, digits_in_a_loop_of_its_own])
def test_async_rewards_and_environments_run_inside_a_notebooks_event_loop(runner, reward):
    game = ["environment=custom", "environment.max_turns=2", "environment.max_turn_tokens=2"]
    game += ["reward=[function,environment]", "generator.max_new_tokens=30"]
    code = {"reward.function.path": reward, "environment.path": Echo}

    async def cell():
        task = asyncio.current_task()
        result = run(compose(*runner.arguments(*game, name="cell"), code))
        await asyncio.sleep(0)
        assert asyncio.current_task() is task
        return result

    samples = asyncio.run(cell()).samples()
    assert all(sample["reward/environment"] for sample in samples)
    assert samples == run(compose(*runner.arguments(*game), code)).samples()


def test_the_manuals_first_example_runs(runner, model_folder, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    smaller = {"model.path": model_folder, "train.steps": 2, "data.eval_rows": 2}
    monkeypatch.setattr(api, "compose", lambda *given: compose(*given, smaller))
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["result"].metrics()[-1]["step"] == 2
    assert (names["result"].model / "model.safetensors").exists()
