import json
from pathlib import Path

import pytest

from rlhf.data.chat import PromptFormat
from rlhf.environments.observations import ObservationEncoder
from rlhf.environments.tool_calls import parser_for
from rlhf.errors import UserError
from support import tiny
from support.episodes import ARGUMENTS, NAME, TAGGED_JSON, call, teach, template
from support.online_oracle import Oracle
from support.replay import ADAM
from support.runs import write_jsonl

CALCULATOR = Path(__file__).parents[2] / "examples" / "calculator.py"
PAIRS = "{% for k, v in c.function.arguments.items() %}"
TYPES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "u": {"type": ["integer", "string"], "nullable": True},
    "l": {"anyOf": [{"type": "array"}, {"type": "null"}]},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TYPES}}}]
KEYWORDS = PAIRS + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}"
PYTHON_LIST = f"<|tool_call_start|>[{NAME}({KEYWORDS})]<|tool_call_end|>"
TOKEN_QUOTED = (
    f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{PAIRS}"
    """{{ k }}:{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>"""
)
INVOKE = (
    f'<x:invoke name="{NAME}">{PAIRS}'
    '<x:parameter name="{{ k }}" string="{{ v is string }}">{{ v }}</x:parameter>{% endfor %}</x:invoke>'
)
TAGGED_PAIRS = f"<c>{NAME}{PAIRS}<k>{{{{ k }}}}</k><v>{{{{ v }}}}</v>{{% endfor %}}</c>"


def parser(text):
    return parser_for(PromptFormat(tiny.tokenizer(text), "auto", {}), TOOLS)


@pytest.mark.parametrize(
    ("call", "written"),
    [
        (TAGGED_JSON, '<c>\n{"name":"f", "arguments":{"s": "12", "n": 3}}</c>'),
        (f"[CALL]{NAME}[ARGS]{ARGUMENTS}", '[CALL]f[ARGS]{"s": "12", "n": 3}'),
        (
            f"<f={NAME}>{{{{ '\n' }}}}{PAIRS}<p={{{{ k }}}}>\n{{{{ v }}}}\n</p>\n{{% endfor %}}</f>",
            "<f=f>\n<p=s>\n12\n</p>\n<p=n>\n3\n</p>\n</f>",
        ),
        (TAGGED_PAIRS, "<c>f<k>s</k><v>12</v>\n<k>n</k><v>3</v></c>"),
        (PYTHON_LIST, "<|tool_call_start|>[f(s='12', n=3)]<|tool_call_end|>"),
        (f"<function_calls>{NAME}({KEYWORDS})</function_calls>", '<function_calls>\nf(s="12", n=3)</function_calls>'),
        (TOKEN_QUOTED, '<|tool_call>call:f{n:3,s:<|"|>12<|"|>}<tool_call|>'),
        (
            INVOKE,
            '<x:invoke name="f">\n<x:parameter name="s" string="true">12</x:parameter>\n'
            '<x:parameter name="n">3</x:parameter>\n</x:invoke>',
        ),
        (
            f'{NAME}<|content_invoke_tool_json|>{{"name": "{NAME}", "args": {ARGUMENTS}}}<|end_message|>',
            'f<|content_invoke_tool_json|>{"name":"f","args":{"s":"12","n":3}}<|end_message|>',
        ),
    ],
)
def test_calls_are_read_in_the_templates_own_form(call, written):
    parse, expected = parser(template(call)), ("f", {"s": "12", "n": 3})
    assert parse(f"Let me see. {written}{written}", "") == [expected, expected]
    assert parse(f"<think>{written}</think>It is 15.", "") == []
    assert parse(f"<think>{written}", "") == parse(written, "<think>\n") == []
    assert parse(f"<think>a</think>Hm.<think>{written}", "") == parse(written, "<|assistant|>[THINK]So") == []
    assert parse(f"{written}</think>{written}", "<think>") == parse(written, "<think>\n\n</think>\n\n") == [expected]
    assert parser(template(call, most=1))(written * 2, "") == [expected]


def test_a_tagged_object_may_have_its_keys_in_any_order_and_a_broken_one_is_still_a_call():
    turn = '<c>{"arguments": {"s": "</think>"}, "name": "f"}</c><c>{"name": "g"}</c><c>{"name"'
    assert parser(template(TAGGED_JSON))(turn, "") == [("f", {"s": "</think>"}), ("g", {}), ("unknown", None)]


def test_a_reasoning_tag_in_a_calls_arguments_is_only_text():
    turn = call("f", '{"s": "a <think> b"}') + call("f", '{"s": "c </think> d"}')
    assert parser(template(TAGGED_JSON))(turn, "") == [("f", {"s": "a <think> b"}), ("f", {"s": "c </think> d"})]


@pytest.mark.parametrize("spelling", [json.dumps, repr])
def test_tagged_values_may_be_spelt_in_json_or_in_python(spelling):
    given = {"b": True, "l": ["a", None, False]}
    turn = "<c>f<k>s</k><v>True</v>" + "".join(f"<k>{k}</k><v>{spelling(v)}</v>" for k, v in given.items())
    assert parser(template(TAGGED_PAIRS))(turn, "") == [("f", {"s": "True", **given})]


@pytest.mark.parametrize(("text", "value"), [("3", 3), ("null", None), ("3.5", "3.5"), ("'a'", "'a'"), ("a", "a")])
def test_a_value_that_may_be_text_is_read_as_another_type_only_if_the_schema_has_that(text, value):
    assert parser(template(TAGGED_PAIRS))(f"<c>f<k>u</k><v>{text}</v></c>", "") == [("f", {"u": value})]


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        (
            "[f(s='g(n=1), )', l=[true, None, -1.5]), g()]",
            [("f", {"s": "g(n=1), )", "l": [True, None, -1.5]}), ("g", {})],
        ),
        ("f(n=1)\na.b(n={'k': null})", [("f", {"n": 1}), ("a.b", {"n": {"k": None}})]),
        ("[f(1), f(**x), f(n=print(1)), f(n=1)]", [("f", None), ("f", None), ("f", None), ("f", {"n": 1})]),
        ("import os", [("unknown", None)]),
        ("[f(n=1", [("unknown", None)]),
        ("[" * 100_000, [("unknown", None)]),
    ],
    ids=range(6),
)
def test_python_calls_are_read_as_literals_and_never_run(body, calls):
    assert parser(template(PYTHON_LIST))(f"<|tool_call_start|>{body}<|tool_call_end|>", "") == calls


def test_a_call_that_is_broken_or_cut_off_does_not_hide_the_others():
    turn = "<|tool_call>call:f{n:}<tool_call|><|tool_call>call:g{}<tool_call|><|tool_call>call:h{n:1"
    assert parser(template(TOKEN_QUOTED))(turn, "") == [("f", None), ("g", {}), ("h", None)]
    assert parser(template(INVOKE))('<x:invoke name="g"></x:invoke>', "") == [("g", {})]


def test_a_template_that_writes_no_calls_is_read_by_the_tag_in_its_prompt_or_vocabulary():
    told = "{{ 'Call within <tool_call></tool_call>.' if tools }}" + template("")
    assert parser(told)('<tool_call>\n{"name": "f"}\n</tool_call>', "") == [("f", {})]
    with pytest.raises(UserError, match="can't tell how"):
        parser(template(""))
    tokenizer = tiny.tokenizer(template(""))
    tokenizer.add_tokens(["<|tool_call_start|>"])
    form = PromptFormat(tokenizer, "auto", {})
    assert parser_for(form, TOOLS)("<|tool_call_start|>[f(n=3)]<|tool_call_end|>", "") == [("f", {"n": 3})]
    results = [{"role": "tool", "name": "f", "content": text} for text in "78"]
    observed = ObservationEncoder(form, [tokenizer.eos_token_id])(results, is_closed=True)
    assert observed == form.encode_part(f"<|user|>=7{tokenizer.eos_token}<|user|>=8{tokenizer.eos_token}<|assistant|>")


def test_a_form_that_is_not_understood_is_refused():
    with pytest.raises(UserError, match="can't tell how"):
        parser(template(f"<c>{NAME}({PAIRS}{{{{ k }}}}={{{{ v | tojson }}}},{{% endfor %}})"))
    with pytest.raises(UserError, match="shows tools"):
        parser(tiny.TEMPLATE)


@pytest.mark.skipif(not hasattr(tiny.tokenizer(), "response_template"), reason="an older transformers")
def test_a_tokenizers_own_parser_comes_first():
    tokenizer = tiny.tokenizer(template(TAGGED_JSON))
    calls = {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": {"tool_calls": calls, "content": {}}}
    schema = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}
    parse = parser_for(PromptFormat(tokenizer, "auto", {}), [schema])
    assert parse('<do>{"name": "f", "arguments": {"n": 3}}</do>', "<|assistant|>") == [("f", {"n": 3})]
    assert parse("<do>{</do>", "<|assistant|>") == parse("Hello", "<|assistant|>") == []


# What a model is taught to say first to each prompt, and what the tools must answer.
SCRIPTS = {
    "A": (call("calculate", '{"expression": "6*7"}') + call("half", '{"n": "9"}'), ["42", '{"half": 4.5}']),
    "B": (call("calculate", '{"expression": "1/0"}'), ["Error: division by zero"]),
    "C": (call("half", "{}"), ["Error: n: Missing required argument"]),
    "D": (call("sqrt", "{}"), ["Error: there is no tool sqrt, only calculate, half"]),
    "E": (call("half", "{n}"), ["Error: the arguments are malformed, or have no names"]),
    "F": ("42", []),
}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    texts = [f"[calculate][half]<|user|>{prompt}</s><|assistant|>{turn}</s>" for prompt, (turn, _) in SCRIPTS.items()]
    return teach(tmp_path_factory.mktemp("taught"), template(TAGGED_JSON), texts)


def test_a_model_calls_functions_and_reads_their_results(runner, taught):
    (runner.path / "mine.py").write_text("async def half(n: int): return {'half': n / 2}")
    runner.set_reward("def score(completions): return [n % 2 for n, _ in enumerate(completions)]")
    data = write_jsonl(runner.path / "rows.jsonl", [{"prompt": prompt} for prompt in SCRIPTS])
    settings = ["environment=tools", f"environment.tools=[{CALCULATOR}:calculate,{runner.path}/mine.py:half]"]
    settings += [f"model.path={taught}", f"data.train={data}", "generator.top_k=1", "generator.max_new_tokens=170"]
    settings += ["environment.max_turns=2", "algorithm.group_size=2", "train.batch_size=6", "train.steps=1"]
    run = runner.train(*settings, *ADAM, "algorithm.entropy_coef=0.1")
    for sample in run.samples():
        turn, results = SCRIPTS[sample["prompt"]]
        assert [each["content"] for each in sample["turns"][: 1 + len(results)]] == [turn, *results]
        assert len(sample["turns"]) == (2 + len(results) if results else 1)
        observed = [i for i, kept in zip(sample["completion_ids"], sample["completion_mask"], strict=True) if not kept]
        expected = "".join(f"<|user|>={result}</s>" for result in results) + "<|assistant|>" * bool(results)
        assert tiny.tokenizer().decode(observed) == expected
    assert run.steps()[0]["environment/tool_errors"] >= 4 / 6
    assert json.loads((run.path / "checkpoints/step-1/manifest.json").read_text())["identity"]["environment.tools"]
    Oracle(entropy_coef=0.1).check(run, taught)
