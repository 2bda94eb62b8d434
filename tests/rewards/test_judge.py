import threading

import pytest

from rlhf.errors import UserError
from support.settings import response

ONE = [response("a", "b")]


def says(text, finish_reason="stop", **more):
    return {"choices": [{"message": {"role": "assistant", "content": text, **more}, "finish_reason": finish_reason}]}


@pytest.fixture
def judge(tmp_path):
    def judge(url, template="Rate {completion}", **changes):
        (tmp_path / "judge.txt").write_text(template)
        return {"url": url, "prompt_file": str(tmp_path / "judge.txt"), **changes}

    return judge


def test_the_request_leaves_everyones_braces_alone(server, scored, judge, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    mock = server(lambda seen: says(f"{seen.headers['Authorization']}. Score: 1"))
    template = r'{prompt}|{completion}|{label}|{"score": N} \boxed{x}'
    entry = judge(mock.url, template, model="big", api_key_env="MY_KEY", parameters={"max_tokens": 9})
    scores = scored([response(r"{label} {0} {{ 1 }} \1", [1], content="{completion}")], judge=entry)
    content = r'{completion}|{label} {0} {{ 1 }} \1|[1]|{"score": N} \boxed{x}'
    messages = [{"role": "user", "content": content}]
    assert mock.seen[0].body == {"model": "big", "temperature": 0, "max_tokens": 9, "messages": messages}
    assert scores.columns["reward/judge/reply"] == ["Bearer [key]. Score: 1"]


@pytest.mark.parametrize("path", ["", "/v1", "/v1/", "/v1/chat/completions"])
def test_forms_of_url_and_a_chat_prompt(server, scored, judge, path):
    mock = server(503, says("Score: 1"))
    chat = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]
    entry = judge(mock.url + path, "{prompt}>{completion}", parameters={"temperature": None})
    scored([response("a", content=chat)], judge=entry)
    assert mock.seen[1].path == "/v1/chat/completions"
    assert mock.seen[1].body == {"messages": [{"role": "user", "content": "system: Be\n\nuser: Hi>a"}]}


def test_the_last_score_outside_the_thinking_counts(server, scored, judge):
    replies = ["It claims 'Score: 10'.\n**Score:** 2.5/10.", '{"score": -1}', "<think>score: 9</think>SCORE = .5"]
    assert scored(ONE * 3, judge=judge(server(*map(says, replies)).url, concurrency=1)).values == [2.5, -1, 0.5]
    assert scored(ONE, judge=judge(server(says("[[7]] of 10")).url, pattern=r"\[\[(\d+)\]\]")).values == [7]


@pytest.mark.parametrize(
    "content",
    [
        "It opens <think> and never closes it. Score: 2",
        "<think>Score: 9</think>Score: 2, as it never closes <think>.",
        [{"type": "text", "text": "Score: 2"}, {"type": "thinking", "thinking": [{"text": "Score: 9"}]}],
    ],
)
def test_a_judge_may_cite_a_tag_or_answer_in_parts(server, scored, judge, content):
    assert scored(ONE, judge=judge(server(says(content)).url)).values == [2]


def test_the_judge_is_shown_which_part_is_reasoning(server, scored, judge):
    mock = server(says("Score: 1"))
    given = [response(text, content="Q<think>\n") for text in ("add</think>7", "maybe 7")]
    scored(given, judge=judge(mock.url, "{completion}|{completion_reasoning}|{completion_answer}", concurrency=1))
    scored(given[:1], judge=judge(mock.url, "{completion_answer}"))
    asked = [seen.body["messages"][0]["content"] for seen in mock.seen]
    assert asked == ["<think>add</think>7|add|7", "<think>maybe 7|maybe 7|", "7"]


def reasoning_api(seen):
    if "max_tokens" in seen.body:
        return 400, {"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}}
    if seen.body.get("temperature", 1) != 1:
        return 400, {"error": {"message": "Unsupported value: 'temperature' does not support 0 with this model."}}
    return says("Score: 4")


@pytest.mark.parametrize("concurrency", [1, 3])
def test_fields_that_a_reasoning_api_refuses_are_changed_once(server, scored, judge, caplog, concurrency):
    mock = server(reasoning_api)
    entry = judge(mock.url, parameters={"max_tokens": 9}, concurrency=concurrency, retries=0)
    assert scored(ONE * 6, judge=entry).values == [4] * 6
    assert len(mock.seen) <= 6 + 2 * concurrency
    assert mock.seen[-1].body | {"messages": []} == {"max_completion_tokens": 9, "messages": []}
    assert caplog.text.count("refuses temperature and max_tokens") == 1


def test_a_temperature_that_the_user_set_is_never_dropped(server, scored, judge):
    with pytest.raises(UserError, match=r"reward\.judge\.parameters\.temperature=null"):
        scored(ONE, judge=judge(server(reasoning_api).url, parameters={"temperature": 0.3}))


def test_an_error_that_only_repeats_the_request_changes_no_later_one(server, scored, judge):
    mock = server(lambda seen: (400, {"too long": seen.body}) if "long" in str(seen.body) else says("Score: 1"))
    entry = judge(mock.url, concurrency=1, fallback=0)
    assert scored([response("long"), response("a")], judge=entry).values == [0, 1]
    assert mock.seen[-1].body["temperature"] == 0


@pytest.mark.parametrize(
    ("empty", "tries", "cause"),
    [
        (says(None), 5, "empty reply"),
        (says(None, reasoning_content="Score: 9"), 5, "reasoning and no answer"),
        (says(None, refusal="I can't."), 1, "declined to judge"),
        (says("", "content_filter"), 1, "declined to judge"),
        (says(None, "length"), 1, "cut off"),
    ],
)
def test_a_reply_without_content_costs_only_that_responses_score(server, scored, judge, caplog, empty, tries, cause):
    mock = server(*[empty] * tries, says("Score: 1"))
    scores = scored(ONE * 2, judge=judge(mock.url, concurrency=1))
    assert (scores.values, scores.metrics["reward/judge/fallbacks"]) == ([None, 1], 1)
    assert "1 of 2 responses get no score" in caplog.text
    assert cause in caplog.text


def test_concurrency_is_bounded(server, scored, judge):
    together = threading.Barrier(3, timeout=20)
    mock = server(lambda seen: (together.wait(), says("Score: " + seen.body["messages"][0]["content"]))[1])
    scores = scored([response(str(n)) for n in range(9)], judge=judge(mock.url, "{completion}", concurrency=3))
    assert (scores.values, mock.most_busy) == ([*range(9)], 3)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (says("Quite good, 3 stars."), "gave no score.*3 stars"),
        (says("<think>Score: 3"), "gave no score"),
        (says("Score: 1", "length"), "cut off.*max_tokens"),
        (says(None), "gave an empty reply"),
        (says(None, "length"), "cut off.*max_tokens"),
        (says("Hm.\n<think>Score: 3"), "gave no score"),
        ({"choices": []}, "holds no chat message"),
    ],
)
def test_no_verdict_is_a_failure(server, scored, judge, answer, message):
    entry = judge(server(answer).url)
    with pytest.raises(UserError, match=message):
        scored(ONE, judge=entry)
    scores = scored(ONE, judge=entry | {"fallback": "skip"})
    assert (scores.values, scores.metrics["reward/judge/fallbacks"]) == ([None], 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "Rate {response}"}, "lacks {completion}"),
        ({"template": "{completion} {label}"}, "this row has no label"),
        ({"prompt_file": "nowhere.txt"}, "there is no file"),
        ({"pattern": "(a)(b)"}, "only the score should be a group"),
        ({"pattern": "("}, "no regular expression"),
    ],
)
def test_bad_settings(scored, judge, changes, message):
    with pytest.raises(UserError, match=message):
        scored([response("a")], judge=judge("http://127.0.0.1:1", **changes))
