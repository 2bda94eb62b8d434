import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.shapes.demonstrations import Demonstrations
from support import templates
from support.prepared import chat, data_settings, runs, sets_of, shown, written

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
PARTS = ["a", "b", " ", "\n", "é", "字", "🙂", "assistant", "user\n", '"', "{{ x }}", "\ue000", "rlhf-reply"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=4).map("".join)
FUNCTIONS = st.dictionaries(TEXTS, TEXTS, max_size=2).map(lambda arguments: {"name": "add", "arguments": arguments})


@st.composite
def conversations(draw, is_plain):
    def assistant(**more):
        words, thought = draw(TEXTS), draw(TEXTS)
        ways = [{}, {"content": f"<think>{thought}</think>{words}"}, {"reasoning_content": thought}]
        return {"role": "assistant", "content": words, **more} | draw(st.sampled_from(ways[: 2 if is_plain else 3]))

    messages = [{"role": "system", "content": draw(TEXTS)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(TEXTS)})
        for functions in draw(st.lists(st.lists(FUNCTIONS, min_size=1, max_size=2), max_size=0 if is_plain else 2)):
            messages.append(assistant(tool_calls=[{"type": "function", "function": each} for each in functions]))
            messages += [{"role": "tool", "content": draw(TEXTS)} for _ in functions]
        messages.append(assistant())
    return messages


def spoken(style, message):
    """What a model of that style has to write for this turn."""
    words = message["content"]
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
    if style == "llama3":
        return ";".join(calls) or words.strip()
    if style == "gemma":
        return "\n".join([words, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]).strip()
    if style == "qwen3":
        thought, words = words[7:].split("</think>") if "</think>" in words else ("", words)
        words = f"<think>\n{message.get('reasoning_content', thought)}\n</think>\n\n{words}"
    return words + "".join(f"<call>{call}</call>" for call in calls)


def for_gemma(messages, tools):
    """Its template knows no tools, so they are text, as the manual describes."""
    plain = []
    for message in messages:
        if message["role"] == "tool":
            earlier = plain.pop()["content"] + "\n" if plain[-1]["role"] == "user" else ""
            message = {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
        plain.append(message | {"content": spoken("gemma", message)} if "tool_calls" in message else message)
    if tools:
        offer, own = f"<tools>\n{json.dumps(TOOL)}\n</tools>", plain[0]["content"]
        plain[0] = plain[0] | {"content": f"{own}\n\n{offer}" if plain[0]["role"] == "system" else f"{offer}\n\n{own}"}
    return [{"role": message["role"], "content": message["content"]} for message in plain]


@pytest.mark.parametrize("style", templates.STYLES)
@pytest.mark.parametrize("is_plain", [True, False], ids=["words", "tools"])
@given(data=st.data(), last_turn_only=st.booleans())
def test_the_tokens_are_the_templates_and_just_the_assistants_are_trained(style, is_plain, data, last_turn_only):
    messages, tokenizer = data.draw(conversations(is_plain)), templates.tokenizer(style)
    tools = None if is_plain else data.draw(st.sampled_from([None, [TOOL]]))
    with tempfile.TemporaryDirectory() as folder:
        path = written(Path(folder, "rows.jsonl"), [{"messages": messages, "tools": tools}])
        settings = data_settings(train=path, cache_dir=folder)
        (example,) = sets_of(Demonstrations, settings, tokenizer=tokenizer, last_turn_only=last_turn_only).train

    def own(length, **options):
        return tokenizer.apply_chat_template(messages[:length], tools, return_dict=False, **options)

    messages = for_gemma(messages, tools) if style == "gemma" else messages
    turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"][-1 if last_turn_only else 0 :]
    trained = []
    for group in example.groups:
        seen = []
        for is_trained, ids in runs(group, *group.branches):
            trained += [(seen, tokenizer.decode(ids))] if is_trained else []
            seen = seen + ids
        assert seen in [own(turn + 1) for turn in turns]
    expected = [(own(turn, add_generation_prompt=True), spoken(style, messages[turn]) + "<end>") for turn in turns]
    assert sorted(trained) == sorted(expected)
    assert style == "qwen3" or len(example.groups) == 1


@pytest.fixture
def trained(prepare):
    def trained(template, messages, **keys):
        tokenizer = templates.tokenizer(template)
        return shown(prepare(Demonstrations, [{"messages": messages}], tokenizer=tokenizer, **keys), tokenizer)

    return trained


QWEN = "<start>system\nBe helpful.<end>\n<start>user\nQ<end>\n<start>assistant\n"


def test_a_turn_that_is_rewritten_later_is_a_sample_of_its_own(trained):
    assert trained("qwen3", chat("Q", "<think>x</think>y", "S", "T")) == [
        f"{QWEN}«<think>\nx\n</think>\n\ny<end>»\n",
        f"{QWEN}y<end>\n<start>user\nS<end>\n<start>assistant\n«<think>\n\n</think>\n\nT<end>»\n",
    ]


def test_a_cut_keeps_the_rewritten_turns_that_fit(trained, caplog):
    found = trained("qwen3", chat("Q", "R", "S" * 99, "T"), limit=99, overlong="truncate")
    assert found == [f"{QWEN}«<think>\n\n</think>\n\nR<end>»\n"]
    assert "have turns past 99 tokens" in caplog.text


def test_what_the_generation_prompt_holds_is_not_trained(trained):
    found = trained("qwen3", chat("Q", "R"), chat_template_kwargs={"enable_thinking": False})
    assert found == [f"{QWEN}<think>\n\n</think>\n\n«R<end>»\n"]


OPENS_A_THOUGHT = (
    "{% for m in messages %}<start>{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{{ '<start><think>' if add_generation_prompt }}"
)


def test_reasoning_that_the_template_removes_is_reported(trained, caplog):
    assert trained(OPENS_A_THOUGHT, chat("Q", "y")) == ["<start>Q<end><start>«y<end>»"]
    assert "reasoning" not in caplog.text
    assert trained(OPENS_A_THOUGHT, chat("Q", "<think>x</think>y")) == ["<start>Q<end><start>«y<end>»"]
    assert "1 of 1 rows have reasoning that the chat template removes" in caplog.text


def test_other_words_that_the_template_leaves_out_are_reported(trained, caplog):
    calling = {"role": "assistant", "content": "Wait", "tool_calls": [{"name": "add"}]}
    trained("llama3", [*chat("Q"), calling])
    assert "have an assistant's words that the chat template changes or leaves out" in caplog.text
    no_system = "{% for m in messages if m.role != 'system' %}<start>{{ m.content }}<end>{% endfor %}"
    trained(no_system, [{"role": "system", "content": "Be"}, *chat("Q", "R")])
    assert "have a system message that the chat template changes or leaves out" in caplog.text


def test_a_template_without_an_end_of_turn_token_is_reported(trained, caplog):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert trained(template, chat("Q", "R")) == ["user: Q;assistant:« R;»"]
    assert "teach no way to stop" in caplog.text


def test_an_eos_is_trained_where_it_ends_each_turn_and_not_just_the_chat(trained):
    template = "{% for m in messages %}<start>{{ m.content }}<end>EACH{% endfor %}"
    template += "{{ '<start>' if add_generation_prompt else 'LAST' }}"
    each, last = (
        template.replace("EACH", "<eos>").replace("LAST", ""),
        template.replace("EACH", "").replace("LAST", "<eos>"),
    )
    assert trained(each, chat("Q", "R")) == ["<start>Q<end><eos><start>«R<end><eos>»"]
    assert trained(last, chat("Q", "R", "S", "T")) == ["<start>Q<end><start>«R<end>»<start>S<end><start>«T<end>»<eos>"]
