from contextlib import closing

import pytest

from rlhf.errors import UserError
from rlhf.rewards.function import FunctionSettings
from rlhf.rewards.weighted import WeightedRewards
from rlhf.types import StepInfo
from support.settings import SUPPLIES, job, response

RESPONSES = [response("one", topic="a"), response("three", topic="b")]


@pytest.fixture
def score(tmp_path):
    def score(source, responses=RESPONSES, **weights):
        (tmp_path / "mine.py").write_text(source)
        entries = {
            name: FunctionSettings(kind="function", weight=weight, path=f"{tmp_path}/mine.py:{name}")
            for name, weight in (weights or {"f": 1}).items()
        }
        with closing(WeightedRewards(entries, job().cluster.ranks(), SUPPLIES)) as reward:
            reward.check([each.prompt for each in responses])
            return reward.score(responses, StepInfo(done=3, total=10))

    return score


def test_it_is_called_with_trls_keywords(score):
    scores = score(
        "def f(prompts, completions, completion_ids, topic, trainer_state, log_extra, log_metric, **others):\n"
        "    log_extra('seen', list(zip(prompts, completions, completion_ids, topic)))\n"
        "    log_metric('share', trainer_state.global_step / trainer_state.max_steps)\n"
        "    return [1, 2]"
    )
    assert scores.columns["reward/f/seen"] == [("Question?", "one", [7, 2], "a"), ("Question?", "three", [7, 2], "b")]
    assert scores.metrics == {"reward": 1.5, "reward/f": 1.5, "reward/f/share": 0.3}


def test_chat_prompts_give_chat_completions_and_cannot_be_edited(score):
    chat = [{"role": "user", "content": "Hi"}]
    source = (
        "def f(prompts, completions):\n"
        "    prompts[0].extend(completions[0])\n"
        "    return [prompts[0][-1] == {'role': 'assistant', 'content': 'one'}]"
    )
    assert score(source, [response("one", content=chat)]).values == [1]
    assert len(chat) == 1


@pytest.mark.parametrize(
    "source",
    [
        "async def f(completions): return [len(text) for text in completions]",
        "def f(completions): return map(len, completions)",
        "import torch\ndef f(**_): return torch.tensor([3, 5])",
        "import numpy\ndef f(**_): return [numpy.float32(3), numpy.int64(5)]",
        "import dataclasses\n@dataclasses.dataclass\nclass F:\n    def __call__(self, **_): return (3, 5)\nf = F()",
    ],
)
def test_forms_of_function_and_result(score, source):
    assert score(source).values == [3, 5]


def test_parts_are_weighted_and_none_means_does_not_apply(score):
    source = "def f(**_): return [1, None, None]\ndef g(**_): return [4, 2, None]"
    scores = score(source, [response("a")] * 3, f=2, g=0.5)
    assert scores.values == [4, 1, None]
    assert scores.metrics == {"reward": 2.5, "reward/f": 1, "reward/g": 3, "unscored": 1}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(**_): return [1, float('nan')]", "returned NaN for the completion 'three' to data.jsonl, line 1"),
        ("def f(**_): return [1, float('inf')]", "returned inf"),
        ("def f(**_): return [1, '2']", "returned '2'"),
        ("def f(**_): return [1, [2]]", r"returned \[2\]"),
        ("def f(**_): return [1]", "returned 1 values for 2 completions"),
        ("def f(**_): return 1.0", "returned 1.0 for 2 completions"),
        ("def f(**_): pass", "returned None for 2 completions"),
        ("def f(log_extra): return log_extra('x', [1]) or [1, 2]", "log_extra.* 1 values for 2"),
        ("def f(completions, solution): pass", "needs the argument 'solution'.*topic"),
        ("def ff(**_): pass", "has no function f. Did you mean ff"),
        ("def f(:", "(?s)importing .*SyntaxError"),
        ("import not_installed", "(?s)importing .*line 1.*No module named 'not_installed'"),
        ("import sys\ndef f(**_): sys.exit(0)", "SystemExit"),
    ],
)
def test_a_bad_function_is_an_error_that_names_the_cause(score, source, message):
    with pytest.raises(UserError, match=message):
        score(source)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_an_exception_shows_the_users_frames_and_no_others(score, kind):
    with pytest.raises(UserError) as caught:
        score(f"def helper(): return 1 / 0\n{kind} f(**_): return helper()")
    frames = [line for line in str(caught.value).splitlines() if line.lstrip().startswith("File")]
    assert [frame.rpartition("mine.py")[2] for frame in frames] == ['", line 2, in f', '", line 1, in helper']


def test_a_function_in_a_module(tmp_path, monkeypatch):
    (tmp_path / "my_rewards_package.py").write_text("def f(**_): return [1, 2]")
    monkeypatch.syspath_prepend(tmp_path)
    reward = FunctionSettings(kind="function", weight=1, path="my_rewards_package:f").build("f", SUPPLIES)
    assert reward.score(RESPONSES, StepInfo(0, 1)).values == [1, 2]
    with pytest.raises(UserError, match=r"there is no module not\.there"):
        FunctionSettings(kind="function", weight=1, path="not.there:f").build("f", SUPPLIES)
