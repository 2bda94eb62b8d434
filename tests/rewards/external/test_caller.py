import pytest

from rlhf.errors import UserError
from rlhf.rewards.external import caller
from support.runs import REWARD
from support.settings import job, response

RESPONSES = [response("good"), response("bad"), response("good")]
HEAD = "import asyncio, re, time\n{} f(solution_str):\n    if solution_str == 'good': return 1\n    "
FAILURES = [
    ("def", "return 1 / 0", "ZeroDivisionError"),
    ("def", "return float('nan')", "returned NaN"),
    ("def", "time.sleep(1000)", "no answer within 0.2 s"),
    ("def", "re.match('(a+)+b', 'a' * 99)", "no answer within"),  # keeps the GIL
    ("def", "try: time.sleep(1000)\n    except: return 0", "no answer within"),
    ("async def", "raise TimeoutError('its own')", "TimeoutError: its own"),
    ("async def", "await asyncio.sleep(1000)", "no answer within"),
    ("async def", "try: await asyncio.sleep(1000)\n    except: return 0", "no answer within"),
    ("async def", "time.sleep(1000)", "no answer within"),
]


@pytest.mark.parametrize(("kind", "failure", "message"), FAILURES)
def test_a_failure_stops_or_takes_the_counted_fallback(scored, function, monkeypatch, caplog, kind, failure, message):
    monkeypatch.setattr(caller, "_GRACE_SECONDS", 0.05)
    entry = function(HEAD.format(kind) + failure, timeout_seconds=0.2 if "no answer" in message else 60)
    with pytest.raises(UserError, match=rf"(?s)^reward\.function \(.*{message}.*reward\.function\.fallback"):
        scored(RESPONSES, function=entry)
    scores = scored(RESPONSES, function=entry | {"fallback": -2})
    assert scores.values == [1, -2, 1]
    assert scores.metrics["reward/function/fallbacks"] == 1
    assert scores.columns["reward/function/fallback"] == [None, True, None]
    assert message in caplog.text


def test_skip_leaves_the_entry_out_for_every_response_of_a_failed_call(scored, function):
    scores = scored(RESPONSES, function=function("def f(completions): return [1]", fallback="skip"))
    assert scores.values == [None] * 3
    assert (scores.metrics["reward/function/fallbacks"], scores.metrics["unscored"]) == (3, 3)


def test_a_function_may_use_sigalrm_and_an_event_loop_of_its_own(scored, function):
    source = (
        "import asyncio, signal\ndef f(solution_str):\n"
        "    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))\n"
        "    return asyncio.run(asyncio.sleep(0, 5))"
    )
    scores = scored(RESPONSES, function=function(source, fallback=0))
    assert (scores.values, scores.metrics["reward/function/fallbacks"]) == ([5] * 3, 0)


def test_a_run_stopped_by_a_hang_resumes_with_a_fallback(runner):
    hang = "import time\n" + REWARD.replace(
        "**_):", "trainer_state):\n    time.sleep(1000 * trainer_state.global_step)"
    )
    runner.set_reward(hang)
    assert "no answer within 0.3 s" in runner.error("reward.function.timeout_seconds=0.3")
    assert runner.folder().checkpoints() == ["step-1"]
    first, second = runner.train("reward.function.timeout_seconds=0.1", "reward.function.fallback=0.25").steps()
    assert "reward/function/fallbacks" not in first
    assert (second["reward"], second["reward/function/fallbacks"]) == (0.25, 16)


def test_only_keys_that_shape_the_scores_are_part_of_a_runs_identity():
    settings = ["data=gsm8k", "reward=[function,remote,math]", "reward.function.path=a.py:f"]
    identity = job(*settings, "reward.remote.url=http://127.0.0.1:1", "reward.function.kwargs.n=2").identity("")
    assert {key.removeprefix("reward.") for key in identity if key.startswith("reward.")} == {
        *("function.kind", "function.weight", "function.path", "function.kwargs.n", "remote.kind", "remote.weight"),
        *("math.kind", "math.weight", "math.require_finished", "math.timeout_seconds"),
    }
