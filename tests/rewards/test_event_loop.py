"""Rewards and environments that are called while an event loop runs on the same thread, as in a notebook's cell."""

import asyncio
import re
import threading
from contextlib import closing

import pytest

from rlhf.errors import UserError
from rlhf.rewards.external import caller
from rlhf.user_code import event_loop
from support.settings import response

HEAD = "import asyncio, time\n{} f(solution_str):\n    if solution_str == 'good': return 1\n    "
RESPONSES = [response("good"), response("bad"), response("good")]


def in_a_cell(work):
    async def cell():
        return work()

    with closing(asyncio.new_event_loop()) as loop:  # asyncio.run would take over Ctrl-C
        return loop.run_until_complete(cell())


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(caller, "_GRACE_SECONDS", 0.2)
    monkeypatch.setattr(event_loop, "_CANCELLING_SECONDS", 0.2)


def test_a_server_is_asked_and_no_helper_is_left(server, scored):
    url = server(503, {"rewards": [4]}).url
    earlier = set(threading.enumerate())
    assert in_a_cell(lambda: scored(RESPONSES[:1], remote={"url": url})).values == [4]
    for thread in set(threading.enumerate()) - earlier:
        if isinstance(thread, event_loop._HelperThread):
            thread.join(20)
            assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:coroutine 'sleep' was never awaited")
@pytest.mark.parametrize(
    ("kind", "failure", "message"),
    [
        ("async def", "1 / 0", 'recent call last):\n  File "{}", line 4, in f'),
        ("async def", "await asyncio.sleep(1000)", "no answer within"),
        ("def", "return asyncio.run(asyncio.sleep(0, 1)) / 0", 'recent call last):\n  File "{}", line 4, in f'),
        ("def", "asyncio.run(asyncio.sleep(1000))", "no answer within"),
        ("def", "return asyncio.sleep(1000)", "no answer within"),
        ("def", "time.sleep(1000)", "no answer within"),
    ],
)
def test_a_failure_is_named_and_takes_the_fallback(scored, function, caplog, kind, failure, message):
    entry = function(HEAD.format(kind) + failure, timeout_seconds=0.3 if "no answer" in message else 60, fallback=-2)
    assert in_a_cell(lambda: scored(RESPONSES, function=entry)).values == [1, -2, 1]
    assert message.format(entry["path"].removesuffix(":f")) in caplog.text


def test_a_coroutine_that_blocks_the_helper_stops_the_run(scored, function):
    entry = function(HEAD.format("async def") + "time.sleep(1000)", timeout_seconds=0.2)
    with pytest.raises(UserError, match="no answer within"):
        in_a_cell(lambda: scored(RESPONSES, function=entry))


def test_a_blocking_coroutine_behind_a_plain_function_holds_up_no_later_call(scored, function):
    source = HEAD.format("async def") + "time.sleep(1000)\ndef g(solution_str): return f(solution_str)"
    entry = function(source, "g", timeout_seconds=0.3, fallback=-2)
    assert in_a_cell(lambda: scored(RESPONSES, function=entry)).values == [1, -2, 1]


GAME = """
import asyncio, signal, threading, time
from rlhf.agent import Environment

def note(text): print(text, file=open("notes", "a"), flush=True)
def interrupt(): signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

class Game(Environment):
    def close(self): note("closed")

    {} step(self, action):
        try:
            {}
        finally:
            note("ended")
"""


def play_in_a_cell(runner, kind, step, *more):
    """Returns the exit status of a run whose episodes go one at a time, and what its environments have noted."""
    (runner.path / "game.py").write_text(GAME.format(kind, step))
    game = ["environment=custom", "environment.path=game.py:Game", "environment.concurrency=1", "reward=environment"]
    status = in_a_cell(lambda: runner.main(runner.arguments(*game, *more)))
    return status, notes.read_text().split() if (notes := runner.path / "notes").exists() else []


@pytest.mark.parametrize(
    ("kind", "wait", "expected"),
    [
        ("async def", "await asyncio.sleep", ["ended"]),
        ("def", "time.sleep", ["ended"]),
        ("async def", "time.sleep", []),
    ],
)
def test_ctrl_c_ends_a_step_and_the_environment_can_still_be_closed(runner, kind, wait, expected):
    assert play_in_a_cell(runner, kind, f"interrupt(); {wait}(1000)") == (130, [*expected, "closed"])


def test_ctrl_c_is_seen_though_it_does_not_end_the_wait_of_the_main_thread(runner):
    # The signal is raised on the helper, so the main thread's wait isn't broken off.
    step = "await asyncio.sleep(0.05); signal.raise_signal(signal.SIGINT); await asyncio.sleep(20); note('went on')"
    assert play_in_a_cell(runner, "async def", step) == (130, ["ended", "closed"])


def test_plain_steps_that_go_one_at_a_time_keep_the_main_thread_and_their_time_limit(runner):
    step = "note(threading.current_thread().name); time.sleep(1000)"
    found = play_in_a_cell(runner, "def", step, "environment.timeout_seconds=0.3")
    assert found == (1, ["MainThread", "ended", "closed"])
    assert re.search(r"step gave no answer within 0\.3 s for \S+data.jsonl, line \d", runner.err)


def test_an_async_step_that_blocks_times_out_and_is_closed(runner):
    assert play_in_a_cell(runner, "async def", "time.sleep(1000)", "environment.timeout_seconds=0.3") == (1, ["closed"])
    assert "no answer within 0.3 s" in runner.err
