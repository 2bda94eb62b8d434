"""Rewards and environments that are called while an event loop runs on the same thread, as in a notebook's cell."""

import asyncio
import signal
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from rlhf.environments.runner import EnvironmentRunner, call_user_code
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


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


async def waits(seen):
    try:
        interrupt()
        await asyncio.sleep(1000)
    finally:
        seen.append("ended")


async def blocks(seen):
    interrupt()
    time.sleep(1000)


def plain(seen):
    try:
        interrupt()
        time.sleep(1000)
    finally:
        seen.append("ended")


@pytest.mark.parametrize(("step", "expected"), [(waits, ["ended"]), (plain, ["ended"]), (blocks, [])])
def test_ctrl_c_ends_a_step_and_the_environment_can_still_be_closed(step, expected):
    def play():
        with closing(EnvironmentRunner(1, None)) as runner:
            with pytest.raises(KeyboardInterrupt):
                runner.run_all("step", [("row", partial(call_user_code, step, seen))])
            runner.run_all("close", [("row", partial(call_user_code, seen.append, "closed"))])

    seen = []
    in_a_cell(play)
    assert seen == [*expected, "closed"]


def test_ctrl_c_is_seen_though_it_does_not_end_the_wait_of_the_main_thread():
    async def step():
        await asyncio.sleep(0.05)
        signal.raise_signal(signal.SIGINT)  # on the helper, so the main thread's wait isn't broken off
        await asyncio.sleep(20)
        seen.append("went on")

    def play():
        with closing(EnvironmentRunner(1, None)) as runner, pytest.raises(KeyboardInterrupt):
            runner.run_all("step", [("row", step)])

    seen = []
    in_a_cell(play)
    assert seen == []


def test_plain_steps_that_go_one_at_a_time_keep_the_main_thread_and_their_time_limit():
    def step():
        threads.append(threading.current_thread())
        time.sleep(1000)

    def play():
        with closing(EnvironmentRunner(1, 0.3)) as runner:
            runner.run_all("step", [("row 7", partial(call_user_code, step))])

    threads = []
    with pytest.raises(UserError, match=r"no answer within 0\.3 s for row 7"):
        in_a_cell(play)
    assert threads == [threading.main_thread()]
