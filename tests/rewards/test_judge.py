import threading

import pytest

from rlhf.errors import UserError
from support.settings import response

ONE = [response("a", "b")]


def says(text, finish_reason="stop"):
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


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
        (says(None), "holds no chat message"),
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
