import json

import pyarrow as pa
import pytest

from rlhf.data.shapes.demonstrations import Demonstrations
from rlhf.errors import UserError
from support import templates
from support.prepared import chat, shown

FUNCTION = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "add", "arguments": {"a": 1}}
CALL_IN_TEXT = {"name": "add", "arguments": '{"a": 1}'}


def calling(call, result):
    return [*chat("Q"), {"role": "assistant", **call}, result, {"role": "assistant", "content": "R"}]


ROWS = {
    "OpenAI's tools": {
        "tools": [TOOL],
        "messages": calling(
            {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": CALL_IN_TEXT}]},
            {"role": "tool", "tool_call_id": "1", "content": '{"sum": 2}'},
        ),
    },
    "objects": {
        "tools": [TOOL],
        "messages": calling({"tool_calls": [{"function": CALL}]}, {"role": "tool", "content": {"sum": 2}}),
    },
    "OpenAI's functions": {
        "functions": [FUNCTION],
        "messages": calling(
            {"function_call": CALL_IN_TEXT}, {"role": "function", "name": "add", "content": '{"sum": 2}'}
        ),
    },
    "ShareGPT": {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": who, "value": said}
            for who, said in {
                "human": "Q",
                "function_call": json.dumps(CALL),
                "observation": '{"sum": 2}',
                "gpt": "R",
            }.items()
        ],
    },
}


@pytest.fixture
def trained(prepare):
    def trained(style, *arguments):
        return shown(
            prepare(Demonstrations, *arguments, tokenizer=templates.tokenizer(style)), templates.tokenizer(style)
        )

    return trained


@pytest.mark.parametrize("layout", ROWS)
def test_every_way_to_write_a_tool_call(trained, layout):
    assert trained("qwen2.5", [ROWS[layout]]) == [
        f"<start>system\nBe helpful.\n{json.dumps(TOOL)}<end>\n<start>user\nQ<end>\n"
        f"<start>assistant\n«<call>{json.dumps(CALL)}</call><end>»\n"
        '<start>user\n<result>{"sum": 2}</result><end>\n<start>assistant\n«R<end>»\n'
    ]


def test_a_template_that_knows_no_tools_gets_them_as_text(trained, caplog):
    assert trained("gemma", [ROWS["ShareGPT"]]) == [
        f"<bos><start>user\n<tools>\n{json.dumps(TOOL)}\n</tools>\n\nQ<end>\n"
        f"<start>model\n«<tool_call>\n{json.dumps(CALL)}\n</tool_call><end>»\n"
        '<start>user\n<tool_response>\n{"sum": 2}\n</tool_response><end>\n<start>model\n«R<end>»\n'
    ]
    assert "written into the text as JSON" in caplog.text


def test_neither_tools_nor_arguments_gain_the_nulls_that_arrow_pads_with(trained):
    def row(key):
        function = {"name": "add", "parameters": {"properties": {key: {"type": "integer"}}}}
        call = {"tool_calls": [{"name": "add", "arguments": {key: 1}}]}
        return {"tools": [function], "messages": calling(call, {"role": "tool", "content": "2"})}

    rows = [row("a"), row("b")]
    assert "None" in repr(pa.Table.from_pylist(rows)["tools"].to_pylist())
    assert trained("qwen2.5", rows, "rows.parquet") == trained("qwen2.5", rows)
    assert "null" not in "".join(trained("qwen2.5", rows))


def test_nulls_that_are_meant_stay(trained):
    function = {"name": "add", "parameters": {"properties": {"a": {"default": None}}}}
    call = {"tool_calls": [{"name": "add", "arguments": {"a": None}}]}
    (text,) = trained("qwen2.5", [{"tools": [function], "messages": calling(call, {"role": "tool", "content": "2"})}])
    assert '{"default": null}' in text
    assert '{"a": null}' in text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat("Q", "R"), "tools": "add, subtract"}, "'tools' must be a list of tools' JSON schemas"),
        ({"messages": [*chat("Q"), {"from": "function_call", "value": "add(1)"}]}, "an object with a name"),
        ({"messages": [*chat("Q"), {"role": "assistant", "function_call": CALL | {"arguments": "{a"}}]}, "JSON object"),
        ({"messages": chat("Q") + chat("S", "R")}, "line 1: the chat template failed: Roles must alternate"),
    ],
)
def test_faults_are_named(trained, row, message):
    with pytest.raises(UserError, match=message):
        trained("gemma", [row])


def test_half_of_a_surrogate_pair_in_a_call_is_a_bad_row(prepare):
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": "\ud83d"}}]}
    with pytest.raises(UserError, match="line 1: the chat holds half of a surrogate pair"):
        prepare(Demonstrations, json.dumps({"messages": [*chat("Q"), call]}))


OTHER_CALL = {"name": "add", "arguments": {"a": 2}}
RESULTS = [{"role": "tool", "content": text} for text in "12"]


def parallel(words):
    """Gives one chat with two calls at once, in each way to write it."""
    calls, said = [CALL, OTHER_CALL], [{"from": "gpt", "value": words}] if words else []
    observed = [{"from": "observation", "value": text} for text in "12"]
    uses = [{"type": "tool_use", "id": "1", "name": "add", "input": call["arguments"]} for call in calls]
    results = [{"type": "tool_result", "content": content} for content in ("1", [{"type": "text", "text": "2"}])]
    return [
        [*said, *({"from": "function_call", "value": json.dumps(call)} for call in calls), *observed],
        [*said, {"from": "function_call", "value": json.dumps(calls)}, *observed],
        [
            {"role": "assistant", "content": words, "tool_calls": [CALL]},
            {"role": "assistant", "tool_calls": [OTHER_CALL]},
            *RESULTS,
        ],
        [
            {"role": "assistant", "content": [{"type": "text", "text": words}, *uses]},
            {"role": "user", "content": results},
        ],
    ]


@pytest.mark.parametrize("words", ["", "Wait."])
def test_parallel_calls_are_one_turn(trained, words):
    rows = [{"messages": [*chat("Q"), *middle, {"from": "gpt", "value": "R"}]} for middle in parallel(words)]
    assert trained("qwen2.5", rows) == len(rows) * [
        "<start>system\nBe helpful.<end>\n<start>user\nQ<end>\n"
        f"<start>assistant\n«{words}<call>{json.dumps(CALL)}</call><call>{json.dumps(OTHER_CALL)}</call><end>»\n"
        "<start>user\n<result>1</result>\n<result>2</result><end>\n<start>assistant\n«R<end>»\n"
    ]


def test_calls_stay_apart_after_a_result_or_if_one_is_untrained(trained):
    call = {"from": "function_call", "value": json.dumps(CALL)}
    for middle in ([call, RESULTS[0], call], [call | {"weight": 0}, call]):
        assert trained("qwen2.5", [{"messages": [*chat("Q"), *middle]}])[0].count("<start>assistant") == 2


def test_a_template_that_shows_only_the_first_call_gets_a_warning(trained, caplog):
    style = templates.STYLES["qwen2.5"].replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")
    trained(style, [{"messages": [*chat("Q"), *parallel("")[0]]}])
    assert "have tool calls that the chat template leaves out" in caplog.text


def reasoning(*parts):
    return [{"messages": chat([{"type": "text", "text": "Q"}], [*parts, {"type": "text", "text": "R"}])}]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "T", "signature": "s"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "T"}]},
        {"type": "reasoning", "text": "T"},
        {"type": "reasoning", "reasoning": "T"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "T"}]},
        {"type": "reasoning_text", "text": "T"},
    ],
    ids=str,
)
def test_a_thinking_part_is_reasoning(trained, part, name):
    (text,) = trained("qwen3", reasoning(part, {"type": "redacted_thinking", "data": "x"}), name)
    assert text.endswith("<start>assistant\n«<think>\nT\n</think>\n\nR<end>»\n")


def test_reasoning_reaches_any_template_that_shows_it_or_gets_a_warning(trained, caplog):
    rows = reasoning({"type": "thinking", "thinking": "Hmm"})
    assert "\nHmm\n" in trained(templates.STYLES["qwen3"].replace("m.reasoning_content", "m.thinking"), rows)[0]
    assert "have reasoning" not in caplog.text
    assert "«R<end>»" in trained("qwen2.5", rows)[0]
    assert "have reasoning that the chat template removes" in caplog.text
    with pytest.raises(UserError, match="hold images"):
        trained("qwen3", reasoning({"type": "image", "url": "a.png"}))
