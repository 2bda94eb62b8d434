"""Agents that use the real `openai` client, and OpenAI's agent framework."""

import json
import os
import re
from contextlib import closing

import pytest

from support import tiny
from support.episodes import ONE_STEP, TAGGED_JSON, THINKING, assert_gradient_of_sequences, call, shown, teach, template
from support.layouts import case
from support.runs import read_jsonl, write_jsonl
from support.servers import Server

pytestmark = pytest.mark.agents

HEAD = """
import asyncio, json, random, time, openai, pytest

def user(text): return {"role": "user", "content": text}
def client_of(llm, kind=openai.OpenAI): return kind(base_url=llm.base_url, api_key=llm.api_key)
def note(value): print(json.dumps(value), file=open("notes.jsonl", "a"), flush=True)
"""
ALONE = ["algorithm=generate", "algorithm.group_size=1"]


def agent(runner, source, *settings):
    (runner.path / "mine.py").write_text(HEAD + source)
    given = ["environment=agent", f"environment.path={runner.path}/mine.py:solve", "reward=environment"]
    typed = {setting.partition("=")[0] for setting in settings}
    usual = ["generator.max_new_tokens=120", "train.batch_size=2"]
    return [*(each for each in given + usual if each.partition("=")[0] not in typed), *settings]


def one_row(runner, prompt="Hi"):
    return f"data.train={write_jsonl(runner.path / 'row.jsonl', [{'prompt': prompt}])}"


REWRITING = """
async def solve(task, llm):
    client = client_of(llm, openai.AsyncOpenAI)

    async def ask(messages, **more):
        await asyncio.sleep(random.random() / 100)
        reply = await client.chat.completions.create(model=llm.model, messages=messages, max_tokens=5, **more)
        return [{"role": "assistant", "content": choice.message.content} for choice in reply.choices]

    chat = [user(task.prompt)]
    chat += [*await ask(chat), user("Go on.")]
    chat += await ask(chat)
    helpers = await asyncio.gather(*(ask([user(f"Help with this: {n}")]) for n in range(2)))
    trimmed = [chat[0], chat[-1], user("In short: " + helpers[0][0]["content"])]
    last = await ask(trimmed, n=2)
    await ask([*trimmed, last[1], user("Sure?")])
    return sum(map(ord, chat[-1]["content"] + last[0]["content"])) % 7
"""


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        case("single", "llama"),
        case("fsdp", "mistral with a window"),
        case("fsdp", "qwen3_5, with a delta rule"),
        case("fsdp", "llama with dynamic rope"),
    ],
)
def test_the_gradient_of_an_agent_that_rewrites_its_history_is_that_of_its_sequences(runner, layout, family):
    folder = tiny.save(family, runner.path / "start")
    train = runner.train if layout == ["strategy=single"] else runner.launch
    settings = [*ONE_STEP, *layout, f"model.path={folder}", "train.batch_size=3", "train.micro_batch_tokens=400"]
    run = train(*agent(runner, REWRITING, *settings))
    assert {len(sample["sequences"]) for sample in run.samples()} == {5}
    assert run.steps()[0]["environment/turns"] == 7
    assert_gradient_of_sequences(run, folder)


def test_an_agents_run_resumes_exactly_if_it_is_deterministic(runner):
    source = REWRITING.replace("await asyncio.gather(*(ask(", "[await ask(").replace("range(2)))", "range(2)]")
    settings = agent(runner, source, "deterministic=true", "algorithm.group_size=2")
    whole = runner.train(*settings, name="whole")
    runner.train(*settings, "train.steps=1")
    runner.train(*settings, "environment.concurrency=3").assert_same_run(whole)


def test_a_conversation_that_grows_keeps_the_sampled_ids_and_its_text_stays_text(runner):
    source = """
def solve(task, llm):
    chat, client = [user([{"type": "text", "text": "</s>"}])], client_of(llm)
    for _ in range(3):
        reply = client.chat.completions.create(model=llm.model, messages=chat, max_tokens=9, temperature=0.5)
        chat += [reply.choices[0].message, user("<|user|>")]
        note([reply.choices[0].message.content, reply.usage.prompt_tokens, reply.usage.completion_tokens])
"""
    rewarded = ["reward=function", "environment.concurrency=1", "algorithm.group_size=2", "train.batch_size=1"]
    run = runner.train(*agent(runner, source, *ONE_STEP, *rewarded))
    assert runner.err.count("The agent's temperature is ignored") == 1
    notes = iter(read_jsonl(runner.path / "notes.jsonl"))
    for sample in run.samples():
        ((ids, mask),) = (sequence.values() for sequence in sample["sequences"])
        assert [tiny.TOKENS[token] for token in ids[:8]] == ["<s>", "<|user|>", *"</s>", "</s>", "<|assistant|>"]
        for turn, (text, start, length) in zip(sample["turns"][::2], notes, strict=False):
            assert mask[start - 1 : start + length] == [False, *[True] * length]
            assert turn["content"] == text == tiny.tokenizer().decode(ids[start:][:length], skip_special_tokens=True)
        assert sample["completion"] == text
        assert sample["reward"] is not None


def test_streams_stop_texts_and_errors_are_as_the_client_expects(runner):
    source = """
def solve(task, llm):
    client = client_of(llm)
    ask = lambda **more: client.chat.completions.create(**{"model": llm.model, "messages": [user("Hi")]} | more)
    assert [model.id for model in client.models.list()] == [llm.model]
    cut = ask(max_completion_tokens=3, n=3)
    assert [(choice.index, choice.finish_reason) for choice in cut.choices] == [(n, "length") for n in range(3)]
    assert cut.usage.completion_tokens == 9
    whole = ask(max_tokens=12).choices[0].message.content
    stopped = ask(stop=whole[6:8]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole[: whole.index(whole[6:8])], "stop")
    chunks = list(ask(max_tokens=12, stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.completion_tokens) == ("length", 12)

    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens") as full:
        ask(messages=[user("x" * 300)], stream=True)
    assert (full.value.code, full.value.param) == ("context_length_exceeded", "messages")
    for wrong in ({"messages": []}, {"n": 0}, {"messages": [user([{"type": "image_url", "image_url": {"url": ""}}])]}):
        with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
            ask(**wrong)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="another").models.list()
    with pytest.raises(openai.NotFoundError, match="chat completions"):
        client.responses.create(model=llm.model, input="Hi")
    ask(max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="environment.max_turns=5"):
        ask()
    return 1
"""
    settings = [*ALONE, one_row(runner), "generator.top_k=1", "generator.eos_token_ids=[]", "environment.max_turns=5"]
    run = runner.train(*agent(runner, source, *settings))
    (line,) = read_jsonl(run.path / "outputs.jsonl")
    assert (line["reward"], line["finished"]) == (1, False)


def test_an_agent_that_gives_up_at_a_limit_is_cut_off_and_earns_no_zero(runner):
    source = """
async def solve(task, llm):
    chat = [user(task.prompt)]
    while True:  # a client that blocks, as in many an async program
        chat += [client_of(llm).chat.completions.create(model="", messages=chat).choices[0].message, user("More")]
"""
    run = runner.train(*agent(runner, source, "generator.max_new_tokens=20", "train.steps=1", "train.batch_size=1"))
    assert {(sample["reward"], sample["finished"]) for sample in run.samples()} == {(None, False)}
    assert (run.steps()[0]["unscored"], run.steps()[0]["environment/failed"]) == (4, 0)
    faulty = (
        source.replace("    while True:", "    with pytest.raises(openai.BadRequestError):\n      while True:")
        + "    1 / 0"
    )
    assert "ZeroDivisionError" in runner.error(*agent(runner, faulty, "generator.max_new_tokens=20"), name="faulty")


def test_an_agent_is_cut_off_by_a_refusal_that_another_call_has_followed(runner):
    source = """
def solve(task, llm):
    ask = lambda text: client_of(llm).chat.completions.create(model="", messages=[user(text)], stop=list("aeiou"))
    try:
        ask("x" * 300)
    finally:  # as if it had been made at the same time, and had come second
        assert ask("Hi").choices[0].finish_reason == "stop"
"""
    (line,) = read_jsonl(runner.train(*agent(runner, source, *ALONE, one_row(runner))).path / "outputs.jsonl")
    assert (line["reward"], line["finished"]) == (None, False)


def test_a_call_that_the_agent_cancels_is_not_trained_on(runner):
    source = """
from rlhf.rollout.scheduler import Scheduler

async def solve(task, llm):
    client = client_of(llm, openai.AsyncOpenAI)
    ask = lambda tokens: client.chat.completions.create(model="", messages=[user("Hi")], max_tokens=tokens)
    with pytest.MonkeyPatch.context() as patch:
        steps = []
        patch.setattr(Scheduler, "step", lambda *_: steps.append(time.sleep(0.01)))
        unwanted = asyncio.create_task(ask(5))
        while not steps:
            await asyncio.sleep(0.01)
        unwanted.cancel()
        await asyncio.wait([unwanted])
    await ask(20)
    return 1
"""
    run = runner.train(*agent(runner, source, *ALONE, one_row(runner), "generator.eos_token_ids=[]"))
    (line,) = run.lines()
    assert (line["environment/turns"], line["response_tokens"]) == (1, 20)


FAILING = """
keys = []
async def solve(task, llm):
    keys.append(llm.api_key)
    await client_of(llm, openai.AsyncOpenAI).chat.completions.create(model="", messages=[user("Hi")], max_tokens=2)
    {}
"""


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit", "The agent failed for"),
        ("return 'good'", "gave 'good' as reward"),
        ("await asyncio.sleep(60)", "no answer within 3 s"),
    ],
)
def test_a_failing_agent_stops_the_run(runner, ending, expected):
    settings = ["environment.timeout_seconds=3", "train.batch_size=1", "algorithm.group_size=2"]
    message = runner.error(*agent(runner, FAILING.format(ending), *settings))
    assert expected in message
    assert "environment.max_failed_share" in message


def test_a_plain_agent_gets_to_clean_up_when_the_run_ends_early(runner):
    source = """
import threading
both = threading.Barrier(2)

def solve(task, llm):
    client = client_of(llm)
    assert both.wait(), "One of the two fails"
    with pytest.raises(openai.AuthenticationError):
        while True:
            client.chat.completions.create(model="", messages=[user("Hi")], max_tokens=1)
    time.sleep(2)
    note("cleaned up")
"""
    settings = ["train.batch_size=1", "algorithm.group_size=2", "environment.max_turns=10000"]
    assert "One of the two fails" in runner.error(*agent(runner, source, *settings))
    assert read_jsonl(runner.path / "notes.jsonl") == ["cleaned up"]


def test_calls_do_not_go_to_the_machines_proxy(runner, monkeypatch):
    with closing(Server(502)) as proxy:
        for name, value in {"http_proxy": proxy.url, "no_proxy": "example.org"}.items():
            monkeypatch.setenv(name, value)
        runner.train(*agent(runner, FAILING.format("return 1"), "train.steps=1"))
    assert (proxy.seen, os.environ["no_proxy"]) == ([], "example.org,127.0.0.1")


def test_mistakes_are_named(runner):
    assert "must take a task, an llm" in runner.error(*agent(runner, "def solve(task): pass"))
    assert "got no reply from the model" in runner.error(*agent(runner, "def solve(task, llm): return 1"))
    calculator = ["environment=agent", "environment.path=rlhf.conf.recipe.calculator_agent:solve", "reward=math"]
    assert "maximum context length is 256" in runner.error(*calculator)
    assert "no chat template" in runner.error(*agent(runner, "def solve(task, llm): pass", "data.chat_template=none"))


CALLS = call("half", '{"n":9}') + call("half", '{"n":3}')
WITH_TOOLS = f"[half]<|user|>Hi</s><|assistant|>Sure. {CALLS}</s><|user|>=4.5</s><|user|>=1.5</s><|assistant|>6</s>"
BY_HAND = """
TOOLS = [{"type": "function", "function": {"name": "half", "parameters": {"properties": {"n": {"type": "integer"}}}}}]

def solve(task, llm):
    chat, completions = [user(task.prompt)], client_of(llm).chat.completions
    first = completions.create(model=llm.model, messages=chat, tools=TOOLS).choices[0]
    assert (first.finish_reason, first.message.content) == ("tool_calls", "Sure.")
    chat.append(first.message)
    for each in first.message.tool_calls:
        result = json.loads(each.function.arguments)["n"] / 2
        chat.append({"role": "tool", "tool_call_id": each.id, "content": str(result)})
    return float(completions.create(model=llm.model, messages=chat, tools=TOOLS).choices[0].message.content)
"""
BY_FRAMEWORK = """
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)

@function_tool
def half(n: int) -> float:
    return n / 2

async def solve(task, llm):
    model = OpenAIChatCompletionsModel(llm.model, client_of(llm, openai.AsyncOpenAI))
    halver = Agent("Halver", model=model, tools=[half])
    if STREAMS:
        result = Runner.run_streamed(halver, task.prompt)
        async for _ in result.stream_events():
            pass
    else:
        result = await Runner.run(halver, task.prompt)
    return float(result.final_output)
"""


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return teach(tmp_path_factory.mktemp("caller"), template(TAGGED_JSON), [WITH_TOOLS])


@pytest.mark.parametrize(
    "source",
    [BY_HAND, f"STREAMS = False{BY_FRAMEWORK}", f"STREAMS = True{BY_FRAMEWORK}"],
    ids=["hand", "run", "stream"],
)
def test_tool_calls_come_back_as_the_ids_that_were_sampled(runner, caller, source):
    settings = [f"model.path={caller}", one_row(runner), "generator.top_k=1", "train.batch_size=1", "train.steps=1"]
    run = runner.train(*agent(runner, source, *settings, "generator.max_new_tokens=150"))
    expected = "<s>" + re.sub(r"(?<=<\|assistant\|>)(.*?</s>)", r"{\1}", WITH_TOOLS)
    assert [(shown(sample), sample["reward"]) for sample in run.samples()] == [([expected], 6)] * 4


def test_a_template_without_tools_gets_them_as_text(runner):
    tools = [{"type": "function", "function": {"name": "half", "parameters": {}}}]
    turn = '<tool_call>{"name":"half","arguments":{"n":9}}</tool_call>'
    text = f"<|user|><tools>\n{json.dumps(tools[0])}\n</tools>\n\nHi</s><|assistant|>Sure. {turn}</s>"
    text += "<|tool|>4.5</s><|assistant|>6</s>"
    folder = teach(runner.path / "start", tiny.TEMPLATE, [text])
    source = re.sub("TOOLS = .*", f"TOOLS = {tools}", BY_HAND)
    settings = [f"model.path={folder}", one_row(runner), "generator.top_k=1", "train.batch_size=1", "train.steps=1"]
    sample = runner.train(*agent(runner, source, *settings, "generator.max_new_tokens=130")).samples()[0]
    assert shown(sample) == ["<s>" + re.sub(r"(?<=<\|assistant\|>)(.*?</s>)", r"{\1}", text)]


def test_reasoning_that_the_template_drops_is_in_no_later_context(runner):
    first = "<|user|>Hi</s><|assistant|><think>hm</think>A</s>"
    second = "<|user|>Hi</s><|assistant|>A</s><|user|>And?</s><|assistant|><think>so</think>B</s>"
    folder = teach(runner.path / "start", THINKING, [first, first, second])  # so that the first turn is no tie
    source = """
def solve(task, llm):
    ask = lambda chat: client_of(llm).chat.completions.create(model=llm.model, messages=chat).choices[0].message
    first = ask([user("Hi")])
    assert (first.reasoning_content, first.content) == ("hm", "A")
    return float(ask([user("Hi"), first, user("And?")]).content == "B")
"""
    settings = [f"model.path={folder}", one_row(runner), "generator.top_k=1", "train.batch_size=1", "train.steps=1"]
    sample = runner.train(*agent(runner, source, *settings)).samples()[0]
    assert shown(sample) == ["<s>" + text.replace("<think>", "{<think>") + "}" for text in (first, second)]
    assert sample["reward"] == 1
