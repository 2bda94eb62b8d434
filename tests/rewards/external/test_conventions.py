import pytest

from rlhf.errors import UserError
from support.settings import response

RESPONSES = [response("one", 3), response("three", 4)]


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    "source",
    [
        "reward_func(queries, prompts): return torch.tensor([len(q) - len(p) for q, p in zip(queries, prompts)])",
        "reward_func(queries, prompts, labels): return torch.tensor([[2.0 * label - 3] for label in labels])",
        "reward_func(a, b, c, /): return [len(q.removeprefix(p)) for q, p in zip(a, b)]",
        "reward_func(queries, *others): return torch.tensor([2.0 * label - 3 for label in others[1]])",
        "reward_func(queries, prompts, labels, **kwargs):\n"
        "    (query,) = queries\n"
        "    return {'rewards': torch.tensor(len(query) - len(prompts[0]))}",
        "reward_func(data_source, solution_str, ground_truth, extra_info=None): return len(solution_str)",
        "reward_func(solution_str, ground_truth): return {'score': torch.tensor(2 * ground_truth - 3)}",
        "reward_func(data_sources, solution_strs, ground_truths, extra_infos): return list(map(len, solution_strs))",
        "reward_func(solution_strs, **_): return [{'score': len(text)} for text in solution_strs]",
        "reward_func(prompts, completions): return list(map(len, completions))",
    ],
)
def test_each_frameworks_signatures(scored, function, kind, source):
    assert scored(RESPONSES, function=function(f"import torch\n{kind} {source}", "reward_func")).values == [3, 5]


def test_an_early_openrlhf_function_gets_the_whole_batch(scored, function):
    entry = function("def f(queries, prompts): return [len(queries)] * len(queries)")
    assert scored(RESPONSES, function=entry).values == [2, 2]


def test_openrlhfs_scores_and_logs_are_kept(scored, function):
    source = (
        "import torch\ndef f(queries, prompts, labels):\n"
        "    n = torch.tensor(labels)\n"
        "    return {'rewards': n * 2, 'scores': n - 3, 'extra_logs': {'n': n, 'query': queries[0]}}"
    )
    scores = scored(RESPONSES, function=function(source))
    assert scores.columns["reward/function/query"] == ["Question?one", "Question?three"]
    assert scores.metrics == {
        "reward": 7,
        "reward/function": 7,
        "reward/function/n": 3.5,
        "reward/function/scores": 0.5,
    }


def test_verl_gets_its_columns_and_kwargs_and_its_details_are_logged(scored, function):
    source = (
        "def f(data_source, solution_str, ground_truth, extra_info, bonus):\n"
        "    seen = f'{data_source} {ground_truth} {extra_info.pop(\"n\")}'\n"
        "    return {'score': bonus if solution_str == 'a' else None, 'acc': solution_str == 'a', 'seen': seen}"
    )
    row = {"data_source": "gsm", "reward_model": {"ground_truth": "18"}, "extra_info": {"n": 2}}
    scores = scored([response(text, "other", **row) for text in "ab"], function=function(source, kwargs={"bonus": 4}))
    assert scores.values == [4, None]
    assert scores.columns["reward/function/seen"] == ["gsm 18 2"] * 2
    assert scores.metrics["reward/function/acc"] == 0.5


def test_a_column_named_like_another_frameworks_argument_stays_a_column(scored, function):
    entry = function("def f(query, solution_str, **_): return [query[0] + solution_str[0]]")
    assert scored([response("a", query=1, solution_str=2)], function=entry).values == [3]


def test_async_calls_overlap_up_to_the_bound(scored, function):
    source = (
        "import asyncio\nbusy, three = [], asyncio.Barrier(3)\n"
        "async def f(solution_str):\n"
        "    busy.append(1)\n    count = len(busy)\n    await three.wait()\n    busy.pop()\n    return count"
    )
    assert max(scored(RESPONSES * 3, function=function(source, concurrency=3, timeout_seconds=20)).values) == 3


def test_an_async_function_behind_a_plain_decorator(scored, function):
    source = "async def g(text): return len(text)\ndef f(solution_str): return g(solution_str)"
    assert scored(RESPONSES, function=function(source)).values == [3, 5]


def test_verl_without_any_ground_truth_is_warned_of(scored, function, caplog):
    scored([response("a")], function=function("def f(solution_str, ground_truth): return 1"))
    assert "gets None as the ground truth" in caplog.text


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        ("def f(solution_str): return {'acc': 1}", {}, "has no 'score'"),
        ("def f(solution_str): return 'yes'", {}, "returned 'yes'"),
        ("def f(solution_str, method): pass", {}, "(?s)needs the argument 'method'.*kwargs.method"),
        ("def f(solution_str, method=1): pass", {"metod": 2}, "kwargs.metod.*Did you mean method"),
        ("def f(solution_strs): return [1]", {}, "1 values for 2"),
        ("def f(queries, prompts, labels, more): pass", {}, "'more'.*queries, prompts and labels"),
        ("def f(queries): return {'reward': 1}", {}, "has no 'rewards'"),
        ("def f(queries): return {'rewards': 1, 'extra_logs': 2}", {}, "as 'extra_logs'"),
    ],
)
def test_mistakes_are_named(scored, function, source, kwargs, message):
    with pytest.raises(UserError, match=message):
        scored(RESPONSES, function=function(source, kwargs=kwargs))


@pytest.mark.parametrize(
    "source",
    [
        "def f(completion_reasoning, completion_answer):\n"
        "    return [10 * len(r) + len(a) for r, a in zip(completion_reasoning, completion_answer)]",
        "def f(solution_str, completion_reasoning, completion_answer):\n"
        "    return 10 * len(completion_reasoning) + len(completion_answer)",
        "def f(queries, prompts, completion_reasoning, completion_answer):\n"
        "    return [10 * len(r) + len(a) for r, a in zip(completion_reasoning, completion_answer)]",
    ],
)
def test_a_function_may_name_the_reasoning_and_the_answer(scored, function, source):
    given = [response(text, content="Q<think>") for text in ("add</think>12", "maybe")]
    assert scored(given, function=function(source)).values == [32, 50]


def test_they_are_not_among_other_keywords_and_a_column_of_their_name_comes_first(scored, function):
    source = "def f(completion_answer, **others): return [completion_answer[0] + ('completion_reasoning' in others)]"
    assert scored([response("a", completion_answer=5)], function=function(source)).values == [5]
