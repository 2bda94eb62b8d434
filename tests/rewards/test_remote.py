import asyncio
import threading

import pytest
from transformers import AutoTokenizer

from rlhf.errors import UserError
from rlhf.rewards.external import caller
from support.servers import DROP, HANG
from support.settings import response

ONE = [response("a")]
KEY = "sk-very-secret"
FIRST_WAIT_SECONDS = caller.FIRST_WAIT_SECONDS


def lengths(seen):
    return {"rewards": [len(query) for query in seen.body["query"]]}


@pytest.mark.parametrize("trouble", [503, 429, DROP, HANG])
def test_passing_trouble_is_retried(server, scored, trouble):
    mock = server(trouble, trouble, {"rewards": [0.7]})
    assert scored(ONE, remote={"url": mock.url, "timeout_seconds": 0.4 if trouble is HANG else 60}).values == [0.7]


def test_retries_are_bounded(server, scored):
    mock = server(503)
    with pytest.raises(UserError, match="tried 5 times, and answered HTTP 503"):
        scored(ONE, remote={"url": mock.url})
    assert len(mock.seen) == 5


@pytest.fixture
def waits(server, monkeypatch):
    """The real waits, which are noted instead of slept."""
    noted, sleep = [], asyncio.sleep
    monkeypatch.setattr(caller, "FIRST_WAIT_SECONDS", FIRST_WAIT_SECONDS)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(noted.append(seconds) or 0) if seconds else sleep(0))
    return noted


def assert_jittered(waits, least):
    assert all(low < wait <= 1.25 * low for wait, low in zip(waits, least, strict=True)), waits


@pytest.mark.parametrize(("trouble", "least"), [(500, [0.5, 1, 2, 4]), (DROP, [0.5, 1, 2, 4]), (503, [1, 4, 16, 60])])
def test_waits_grow_and_have_jitter(server, scored, waits, trouble, least):
    assert scored(ONE, remote={"url": server(*[trouble] * 4, {"rewards": [1]}).url}).values == [1]
    assert_jittered(waits, least)


def test_the_default_retries_outlast_a_rate_limits_minute(server, scored, waits, caplog):
    mock = server(lambda _: 429 if sum(waits) < 60 else {"rewards": [1]})
    assert scored(ONE, remote={"url": mock.url}).values == [1]
    assert caplog.text.count("Waiting") == 1
    assert "HTTP 429" in caplog.text


@pytest.mark.parametrize(
    ("header", "least"),
    [
        *[("7", 7), ("2.5", 2.5), ("90", 90), ("9999", 300), ("soon", 1), ("-3", 1)],
        *[("Fri, 01 Jan 2100 00:00:00 GMT", 300), ("Mon, 01 Jan 2001 00:00:00 GMT", 1)],
    ],
)
def test_retry_after_is_followed_up_to_a_bound(server, scored, waits, header, least):
    scored(ONE, remote={"url": server((429, "", {"Retry-After": header}), {"rewards": [1]}).url})
    assert_jittered(waits, [least])


def test_batches_overlap_up_to_the_bound_and_keep_their_order(server, scored):
    together = threading.Barrier(2, timeout=20)
    mock = server(lambda seen: (together.wait(), lengths(seen))[1])
    responses = [response("x" * n, n or None, content="Q") for n in range(11)]
    assert scored(responses, remote={"url": mock.url, "batch_size": 3, "concurrency": 2}).values == [*range(1, 12)]
    assert (len(mock.seen), mock.most_busy) == (4, 2)
    assert {"query": ["Q", "Qx", "Qxx"], "prompts": ["Q"] * 3, "labels": ["", 1, 2]} in [s.body for s in mock.seen]


def test_the_newest_protocol_with_one_sample_a_call(server, scored):
    mock = server({"rewards": 2, "scores": [1], "extra_logs": {"tests": 3}}, {"rewards": [4], "scores": 0})
    metrics = scored(ONE * 2, remote={"url": mock.url, "batch_size": 1}).metrics
    assert metrics == {"reward": 3, "reward/remote": 3, "reward/remote/scores": 0.5, "reward/remote/tests": 3}


def test_a_retry_goes_to_the_next_replica(server, scored):
    gone, alive = server(), server({"rewards": [1]})
    gone.close()
    assert scored(ONE, remote={"url": [gone.url, alive.url], "retries": 1}).values == [1]
    with pytest.raises(UserError, match="couldn't be reached"):
        scored(ONE, remote={"url": gone.url})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("<html>", "'<html>', which is no JSON object"),
        ([1], "no JSON object"),
        ({"error": "full"}, "has no 'rewards'"),
        ({"rewards": [1, 2]}, "2 values for 1 completions"),
        ({"rewards": [None]}, "returned None"),
        ({"rewards": ["1"]}, "returned '1'"),
        ('{"rewards": [NaN]}', "returned NaN"),
        (404, "(?s)HTTP 404.*Check the path"),
        (401, "No key was sent: .*RLHF_REWARD_TOKEN"),
    ],
)
def test_nonsense_is_not_retried_and_is_never_a_score(server, scored, answer, message):
    mock = server(answer)
    with pytest.raises(UserError, match=message):
        scored(ONE, remote={"url": mock.url})
    assert len(mock.seen) == 1
    scores = scored(ONE, remote={"url": mock.url, "fallback": -1})
    assert (scores.values, scores.metrics["reward/remote/fallbacks"]) == ([-1], 1)


@pytest.mark.parametrize(
    "form", [lambda key: (401, f"Bad {key}"), lambda key: (500, {"error": [key]}), lambda k: {"e": k}]
)
def test_a_key_is_sent_but_never_shown(server, scored, monkeypatch, form):
    monkeypatch.setenv("RLHF_REWARD_TOKEN", KEY + "\n")
    with pytest.raises(UserError, match=r"Bearer \[key\]") as caught:
        scored(ONE, remote={"url": server(lambda seen: form(seen.headers["Authorization"])).url})
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"url": f"http://me:{KEY}@127.0.0.1:1"}, "holds a password or key"),
        ({"url": [f"http://127.0.0.1:1/?api_key={KEY}"]}, "holds a password or key"),
        ({"api_key_env": KEY}, "name of an environment variable"),
        ({"url": "localhost:5000"}, "should look like http"),
        ({"url": "mine.py"}, "use reward=function"),
        ({"url": []}, "should name a server"),
        ({"fallback": "zero"}, "fallback=zero"),
    ],
)
def test_bad_settings(scored, changes, message):
    with pytest.raises(UserError, match=message) as caught:
        scored(ONE, remote={"url": "http://127.0.0.1:1"} | changes)
    assert KEY not in str(caught.value)


def test_a_run_sends_special_tokens_and_resumes_against_another_server(runner, server, model_folder, monkeypatch):
    monkeypatch.setenv("RLHF_REWARD_TOKEN", KEY)
    first, second = server(lengths, 503), server(lengths)
    settings = ["reward=remote", "generator.max_new_tokens=30", "deterministic=true"]  # so a step is one request
    assert "HTTP 503" in runner.error(*settings, f"reward.remote.url={first.url}")
    samples = runner.train(*settings, f"reward.remote.url={second.url}", "reward.remote.batch_size=5").samples()
    assert "Resuming after step 1" in runner.err
    spell = AutoTokenizer.from_pretrained(model_folder).convert_ids_to_tokens
    for sample, query in zip(samples[:16], first.seen[0].body["query"], strict=True):
        assert query.startswith(f"<s><|user|>{sample['prompt']}</s><|assistant|>")
        assert query.endswith("</s>") == (spell(sample["completion_ids"])[-1] == "</s>")
        assert sample["reward"] == len(query)
    assert any(sample["finished"] for sample in samples[:16])
    assert not [path for path in runner.folder().path.rglob("*.*") if KEY.encode() in path.read_bytes()]
